//! Batches for a training loop of the user's own.

use burn::config::Config;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;

use super::batch::Batch;
use super::corpus::{Corpus, CorpusConfig, MAX_SEQ_LEN, TooLong, Wanted};
use super::pack::into_sequences;
use crate::data::options::DataOptions;
use crate::data::read::Dataset;
use crate::data::records::Record;
use crate::error::ensure;
use crate::nn::within;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// How [`Pretrained::batches`] lays records out.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchConfig {
    /// Sequences in a batch. The last may have fewer.
    #[config(default = 2)]
    pub batch_size: usize,
    /// The tokens that a sequence is filled to. A longer text is split, and a longer pair or chat stays
    /// whole, in a sequence of its own.
    #[config(default = 512)]
    pub seq_len: usize,
    /// Whether short examples share sequences.
    #[config(default = true)]
    pub pack: bool,
    /// Decides the order. Change it for each epoch.
    #[config(default = 0)]
    pub seed: u64,
    /// Leaves out pairs and chats of more tokens than this. Without it, one that is longer than
    /// both `seq_len` and the model's length is an error.
    pub skip_longer_than: Option<usize>,
}

impl Pretrained {
    /// One shuffled pass over `records`, tokenized, masked and packed as a `TrainJob` does it.
    /// The watcher gets a note of how many were left out.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Pretrained, Tokenizer};
    /// # let config = DecoderConfig::new(257, 2, 48, MultiHeadAttentionConfig::new(16, 2));
    /// # let model = Pretrained::new(config.init(7, &Backend::Auto.open()?.device)?, Tokenizer::bytes()?)?;
    /// use rotary_lm::{BatchConfig, Record};
    ///
    /// let records = [Record::pair("2+2=", "4"), Record::pair("7+5=", "12")];
    /// for batch in model.batches(&records, &BatchConfig::new(), &())? {
    ///     // Three digits and two end tokens, in one packed sequence.
    ///     assert_eq!(batch.target_count, 5);
    ///     model.decoder().loss(&batch.inputs, &batch.targets, &batch.layout)?;
    /// }
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn batches(
        &self,
        records: &[Record],
        config: &BatchConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<Vec<Batch>> {
        let seq_len = config.seq_len;
        within("batch_size", config.batch_size, 1 << 16)?;
        ensure!(
            (2..=MAX_SEQ_LEN).contains(&seq_len),
            "seq_len must be from 2 to 2^24, not {seq_len}"
        );
        let refuse = TooLong::Refuse {
            limit: "the model's length",
            way_out: "set `skip_longer_than` to leave such records out".into(),
        };
        let (record_len, too_long) = match config.skip_longer_than {
            Some(limit) => (limit, TooLong::Skip),
            None => (self.reach.max(seq_len), refuse),
        };
        let corpus_config = CorpusConfig {
            seq_len,
            record_len: record_len.min(MAX_SEQ_LEN),
            too_long,
            training: true,
            limit: usize::MAX,
            wanted: Wanted::Answers,
        };
        let scratch = std::env::temp_dir();
        let options = DataOptions::default();
        let dataset = Dataset::new(&[], records, &options);
        let corpus = Corpus::build(self, dataset, &corpus_config, &scratch, watcher)?;
        watcher.note(&corpus.summary());

        let mut sequences = into_sequences(corpus.spans.clone(), config.pack, seq_len, config.seed);
        sequences.shuffle(&mut ChaCha8Rng::seed_from_u64(config.seed));
        let batches = sequences.chunks(config.batch_size);
        Ok(batches
            .map(|sequences| Batch::of(&corpus, sequences))
            .collect())
    }
}
