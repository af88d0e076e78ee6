//! A run's data, tokenized, split and packed into rows.

use std::path::Path;

use super::job::TrainJob;
use crate::data::{self, Batch, Corpus, Cutting, DataFiles, PackedRow, Span};
use crate::error::Result;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// The most tokens that are held out by default.
const VALID_TOKENS: f64 = 250_000.0;

pub(super) struct Rows {
    /// The training files' tokens, then the validation files' if there are any.
    pub(super) corpora: Vec<Corpus>,
    pub(super) train: Vec<PackedRow>,
    pub(super) valid: Vec<PackedRow>,
    pub(super) seq_len: usize,
}

/// The inputs in a row.
pub(super) fn inputs(row: &PackedRow) -> usize {
    row.iter().map(|span| span.len as usize - 1).sum()
}

impl Rows {
    pub(super) fn training_batch<'a>(&self, rows: impl Iterator<Item = &'a PackedRow>) -> Batch {
        self.batch(&self.corpora[0], rows)
    }

    pub(super) fn validation_batch<'a>(&self, rows: impl Iterator<Item = &'a PackedRow>) -> Batch {
        self.batch(&self.corpora[self.corpora.len() - 1], rows)
    }

    fn batch<'a>(&self, corpus: &Corpus, rows: impl Iterator<Item = &'a PackedRow>) -> Batch {
        Batch::new(
            &Vec::from_iter(rows.map(|row| row.iter().map(|&span| corpus.tokens(span)).collect())),
            self.seq_len,
        )
    }

    /// The marked tokens of the data's first example.
    pub(super) fn example(&self) -> &[u32] {
        self.corpora[0].tokens(self.corpora[0].spans[0])
    }

    pub(super) fn bytes(&self) -> usize {
        self.corpora.iter().map(Corpus::bytes).sum()
    }
}

pub(super) fn read_data(
    job: &TrainJob,
    model: &Pretrained,
    files: &DataFiles,
    seq_len: usize,
    scratch: &Path,
    watcher: &dyn Watcher,
) -> Result<Rows> {
    let settings = &job.config.training;
    let read = |files: &[std::path::PathBuf], name: &str| {
        let corpus = Corpus::build(
            model,
            files,
            Cutting {
                seq_len,
                training: true,
                limit: usize::MAX,
            },
            scratch,
            watcher,
        );
        corpus.inspect(|corpus| watcher.note(&format!("{name}: {}", corpus.summary())))
    };
    let mut corpora = vec![read(&files.train, "data")?];
    let (train, valid) = if files.valid.is_empty() || settings.valid_fraction == Some(0.0) {
        let usual = (VALID_TOKENS / (corpora[0].bytes() / 4) as f64).min(0.05);
        data::hold_out(
            &corpora[0].spans,
            settings.valid_fraction.unwrap_or(usual),
            settings.seed,
        )
    } else {
        corpora.push(read(&files.valid, "validation data")?);
        (corpora[0].spans.clone(), corpora[1].spans.clone())
    };
    let examples = train.len();
    let held = valid.len();
    let rows = |spans: Vec<Span>| {
        if settings.pack {
            data::pack(spans, seq_len, settings.seed)
        } else {
            spans.into_iter().map(|span| vec![span]).collect()
        }
    };
    let train = rows(train);
    let valid = rows(valid);
    watcher.note(&format!(
        "training on {examples} examples in {} rows of up to {seq_len} tokens; {held} held out",
        train.len()
    ));
    Ok(Rows {
        corpora,
        train,
        valid,
        seq_len,
    })
}
