//! A decoder with its tokenizer, and changing either.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::error::{Result, Setting, diagnostic, ensure};
use crate::formats::{ConfigFile, GenerationFile};
use crate::model::{Decoder, RopeOverride};
use crate::quant::FloatType;
use crate::text::{ChatTemplate, Message, RecordFormat, Role, Tokenizer};
use crate::watcher::Watcher;

/// A language model that is ready to use. A clone is cheap, since it shares the weights and the
/// tokenizer.
///
/// ```no_run
/// use rotary_lm::{Backend, LoadOptions, Pretrained};
///
/// let device = Backend::Auto.open()?.device;
/// let model = Pretrained::load(&LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"), &device, &())?;
/// let prompt = model.prompt("Why is the sea salty?", None)?;
/// let answers = model.generate(&[prompt], &model.generation_defaults(), &mut |_, piece| print!("{piece}"), &())?;
/// println!("\n{} tokens", answers[0].tokens.len());
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pretrained {
    pub(crate) decoder: Decoder,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) generation: GenerationFile,
    pub(crate) record_format: RecordFormat,
    /// The fingerprints of the training files, if this was loaded from the folder of a run of format
    /// version 2. Such a run did not note its records.
    pub(crate) trained_on: Vec<String>,
    /// The config that the decoder came with, as long as that describes it.
    pub(super) file: Option<Arc<ConfigFile>>,
    /// The tokenizer and the end tokens of the model's own files, without any adapter's.
    pub(super) own_tokenizer: Tokenizer,
    pub(super) own_end_tokens: Vec<u32>,
    /// The most tokens that draw no warning.
    pub(crate) reach: usize,
    /// The changes to RoPE that it was loaded with.
    pub(crate) rope_changes: RopeOverride,
    pub(super) stored_as: FloatType,
}

impl Pretrained {
    /// A model from a decoder of your own. It can [`generate`](Pretrained::generate), and
    /// [`save`](Pretrained::save) itself as whichever family of transformers has its settings.
    /// Answers end at the tokenizer's end token.
    ///
    /// ```
    /// use rotary_lm::{Backend, DecoderConfig, GenerateConfig, MultiHeadAttentionConfig, Pretrained, Tokenizer};
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let folder = scratch.path().join("model");
    ///
    /// let device = Backend::Auto.open()?.device;
    /// let tokenizer = Tokenizer::bytes()?;
    /// let config = DecoderConfig::new(tokenizer.vocab_size(), 2, 48, MultiHeadAttentionConfig::new(16, 2));
    /// let decoder = config.init(7, &device)?; // and then train it
    ///
    /// let model = Pretrained::new(decoder, tokenizer)?;
    /// let settings = GenerateConfig::new().with_max_tokens(5);
    /// let answers = model.generate(&[model.prompt("Once", None)?], &settings, &mut |_, _| {}, &())?;
    /// assert!(!answers[0].tokens.is_empty());
    /// model.save(&folder, None)?;
    /// assert!(folder.join("model.safetensors").exists());
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn new(decoder: Decoder, tokenizer: Tokenizer) -> Result<Self> {
        let needed = tokenizer.vocab_size();
        let size = decoder.config().vocab_size;
        ensure!(
            needed <= size,
            "the tokenizer has {needed} token ids, but the decoder has only {size}"
        );
        let mut generation = GenerationFile::default();
        generation.add_end_tokens(tokenizer.special_id("eos_token"));
        let own_end_tokens = generation.end_tokens.clone();
        let own_tokenizer = tokenizer.clone();
        generation.add_end_tokens(tokenizer.end_of_turn());
        Ok(Self {
            reach: decoder.config().reach(),
            decoder,
            tokenizer,
            generation,
            record_format: RecordFormat::default(),
            file: None,
            own_tokenizer,
            own_end_tokens,
            trained_on: Vec::new(),
            rope_changes: RopeOverride::default(),
            stored_as: FloatType::F32,
        })
    }

    /// The same tokenizer, end tokens and sampling defaults around another decoder: usually this
    /// model's own, trained.
    pub fn with_decoder(mut self, decoder: Decoder) -> Result<Self> {
        let old = self.decoder.config();
        let new = decoder.config();
        ensure!(
            new.vocab_size >= old.vocab_size,
            "the decoder has {} token ids, but this model needs {}",
            new.vocab_size,
            old.vocab_size
        );
        if new.rope_settings() != old.rope_settings() {
            self.reach = new.reach();
            self.rope_changes = RopeOverride::default();
        }
        self.file = self.file.filter(|file| file.describes(new));
        self.stored_as = FloatType::F32;
        self.decoder = decoder;
        Ok(self)
    }

    /// Makes each of `tokens` one token, and returns their ids. Their rows start as the mean of the
    /// others, and the decoder [grows](Decoder::grow_vocabulary) if it has no spare ones.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Pretrained, Tokenizer};
    /// # let config = DecoderConfig::new(257, 2, 48, MultiHeadAttentionConfig::new(16, 2));
    /// # let mut model = Pretrained::new(config.init(7, &Backend::Auto.open()?.device)?, Tokenizer::bytes()?)?;
    /// let ids = model.add_tokens(&["<tool>", "</tool>"])?;
    /// assert_eq!(model.tokenizer().encode("<tool></tool>")?, ids);
    /// assert_eq!(model.decoder().config().vocab_size, 259);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn add_tokens(&mut self, tokens: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let mut tokenizer = self.tokenizer.clone();
        let ids = tokenizer.add_tokens(tokens)?;
        let new_ids = self.tokenizer.vocab_size()..tokenizer.vocab_size();
        self.decoder.add_token_rows(new_ids)?;
        self.tokenizer = tokenizer;
        Ok(ids)
    }

    /// Takes `template` if one is given, and sets the variables. Generation then also stops where
    /// the template ends an answer.
    pub(crate) fn set_template(
        &mut self,
        template: Option<ChatTemplate>,
        variables: &Map<String, Value>,
    ) -> Result<()> {
        if let Some(template) = &template {
            template.compiled()?;
        }
        let Some(mut template) = template.or(self.tokenizer.template().cloned()) else {
            ensure!(
                variables.is_empty(),
                "this model has no chat template to take variables"
            );
            return Ok(());
        };
        for (name, value) in variables {
            template = template.with_variable(name, value)?;
        }
        self.tokenizer = self.tokenizer.clone().with_template(template);
        self.generation.add_end_tokens(self.tokenizer.end_of_turn());
        self.generation
            .add_end_tokens(self.tokenizer.end_of_calls());
        Ok(())
    }

    /// The chat template's own tokens, such as `<|im_end|>`, if the model was not taught to stop as
    /// the template does. Their rows are then untrained, and a LoRA adapter must train them for
    /// answers to end: see [`LoraConfig::with_tokens`](crate::LoraConfig::with_tokens).
    pub fn untrained_tokens(&self) -> Vec<u32> {
        let is_new = |id: &u32| !self.own_end_tokens.contains(id);
        let tokenizer = &self.tokenizer;
        let end = tokenizer.end_of_turn().filter(is_new);
        let (Some(template), Some(end)) = (tokenizer.template(), end) else {
            return Vec::new();
        };
        let prompt = tokenizer.render_chat(&[Message::new(Role::User, "a")], true);
        let mut ids = BTreeSet::from([end]);
        ids.extend(tokenizer.markers_in(template.source()));
        ids.extend(tokenizer.markers_in(&prompt.unwrap_or_default()));
        let start = tokenizer.special_id("bos_token");
        let vocab_size = self.decoder.config().vocab_size;
        ids.retain(|id| is_new(id) && Some(*id) != start && (*id as usize) < vocab_size);
        ids.into_iter().collect()
    }

    /// The formats and the system turn that it was trained with. Prompts, chats and data get them.
    pub fn record_format(&self) -> &RecordFormat {
        &self.record_format
    }

    /// Takes what `format` sets, and keeps the rest of [its own](Pretrained::record_format).
    pub fn with_record_format(mut self, format: &RecordFormat) -> Result<Self> {
        format.check()?;
        self.record_format = format.over(&self.record_format);
        Ok(self)
    }

    /// The network. A clone of it shares its weights.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// The network alone.
    pub fn into_decoder(self) -> Decoder {
        self.decoder
    }

    /// The tokenizer, with the chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The hub name or the folder that the weights came from, or nothing.
    pub(crate) fn name(&self) -> &str {
        &self.decoder.origin.base.name
    }

    /// The length to test at, if none is asked for.
    pub(crate) fn usual_length(&self) -> usize {
        let config = self.decoder.config();
        match config.attention.self_extend {
            Some(_) => config.usual_length(),
            None => self.reach,
        }
    }

    /// Warns if `length` tokens are more than the model is meant for.
    pub(crate) fn warn_if_past(&self, length: usize, watcher: &dyn Watcher) -> bool {
        if length > self.reach {
            watcher.advise(&diagnostic!(
                "going past the model's length of {} tokens, where quality falls off; try {} self-extend, or \
                 compare the choices with {}";
                self.reach.to_string(), Setting::RopeScaling, Setting::CompareScalings
            ));
        }
        length > self.reach
    }

    /// Refuses text that the tokenizer maps outside the model.
    pub(crate) fn check_tokens(&self, ids: &[u32]) -> Result<()> {
        let largest = ids.iter().max().copied().unwrap_or(0);
        let size = self.decoder.config().vocab_size;
        ensure!(
            (largest as usize) < size,
            "the tokenizer gave id {largest}, but the model has only {size}; do they match?"
        );
        Ok(())
    }
}
