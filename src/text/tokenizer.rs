//! A model's `tokenizer.json`, with the special tokens and the template that come with it.

use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, Offsets, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use super::settings;
use super::template::ChatTemplate;
use crate::error::{Error, Result, ensure, invalid};
use crate::formats::{ModelFiles, TOOL_TEMPLATE_FILE};
use crate::json::Fields;

/// Nearly every model's tokenizer. Parsing it as such skips the copies that the library makes to
/// tell the kinds apart.
type Bpe = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// Turns text into token ids and back. Clones share the vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) inner: Arc<tokenizers::Tokenizer>,
    /// `tokenizer.json` as it was read.
    pub(super) json: Arc<str>,
    /// Whether the files beside it made `inner` differ from `json`.
    pub(super) adjusted: bool,
    pub(super) settings: Arc<Fields>,
    /// Where it came from, for the files that are copied with a saved model.
    pub(super) files: Option<ModelFiles>,
    pub(super) template: Option<ChatTemplate>,
}

impl Tokenizer {
    /// Whether `other` has the same vocabulary and settings.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.json == other.json && self.settings == other.settings
    }

    /// Whether each id that both have is the same token in both.
    pub(crate) fn shares_ids_with(&self, other: &Self) -> bool {
        let agrees = |(token, id): (String, u32)| {
            let theirs = other.inner.id_to_token(id);
            theirs.is_none_or(|theirs| theirs == token)
        };
        self.inner.get_vocab(false).into_iter().all(agrees)
    }

    /// What `tokenizer.json` would hold for this tokenizer as it is.
    #[cfg(feature = "schema")]
    pub(crate) fn description(&self) -> Result<Value> {
        serde_json::to_value(&*self.inner).map_err(|error| failed(error.into()))
    }

    /// This tokenizer as `tokenizer.json` alone describes it.
    pub(crate) fn unadjusted(self) -> Result<Self> {
        if !self.adjusted {
            return Ok(self);
        }
        Ok(Self {
            files: self.files,
            template: self.template,
            ..Self::from_json(&self.json, Arc::unwrap_or_clone(self.settings))?
        })
    }

    /// Whether this is a chat model's. One whose templates all have other names than `default` is,
    /// though it has no [`template`](Tokenizer::template) until one is chosen.
    pub(crate) fn is_for_chat(&self) -> bool {
        let has_tool_file = |files: &ModelFiles| files.has(TOOL_TEMPLATE_FILE);
        self.template.is_some()
            || self.settings.is_on("chat_template")
            || self.files.as_ref().is_some_and(has_tool_file)
    }

    pub(super) fn from_json(json: &str, settings: Fields) -> Result<Self> {
        // The library panics on some damaged files where it should return an error.
        let parsed = std::panic::catch_unwind(|| {
            json.parse::<Bpe>()
                .map(Into::into)
                .or_else(|_| json.parse())
        });
        let parsed = parsed.unwrap_or_else(|_| Err("its parts contradict each other".into()));
        let mut inner: tokenizers::Tokenizer =
            parsed.map_err(|error| invalid!("not a usable tokenizer: {error}"))?;
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(failed)?;
        Ok(Self {
            inner: Arc::new(inner),
            json: json.into(),
            adjusted: false,
            settings: settings.into(),
            files: None,
            template: None,
        })
    }

    /// The ids of `text`, with the special tokens that the tokenizer itself adds, such as a start
    /// token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, true).map_err(failed)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The ids of `text` and nothing else.
    pub(crate) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, false).map_err(failed)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens. Ids that the tokenizer lacks are skipped, and bad
    /// bytes become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(failed)
    }

    /// The ids of `text` alone, and the bytes of it that each stands for.
    pub(crate) fn encode_with_offsets(&self, text: &str) -> Result<(Vec<u32>, Vec<Offsets>)> {
        let encoding = self.inner.encode(text, false).map_err(failed)?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().to_vec()))
    }

    pub(crate) fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// Whether [`Tokenizer::decode`] leaves this token out, though it has a spelling.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary();
        let token = added.get_added_tokens_decoder().get(&id);
        token.is_some_and(|token| added.is_special_token(&token.content))
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        let ids = self.inner.get_vocab(true).into_values();
        ids.max().map_or(0, |id| id as usize + 1)
    }

    /// No token stands for more bytes than this.
    #[cfg(feature = "serve")]
    pub(crate) fn longest_token(&self) -> usize {
        let tokens = self.inner.get_vocab(true).into_keys();
        tokens.map(|token| token.len()).max().unwrap_or(0)
    }

    /// Makes each of `tokens` one token wherever it appears in a text, and returns their ids. One
    /// that the vocabulary has already keeps its id. A model needs rows for the new ids: see
    /// `Pretrained::add_tokens`.
    pub fn add_tokens(&mut self, tokens: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let mut inner = (*self.inner).clone();
        let mut settings = Fields::clone(&self.settings);
        let mut ids = Vec::new();
        for token in tokens {
            let text = token.as_ref();
            ensure!(!text.is_empty(), "a token cannot be empty");
            if !inner.get_added_vocabulary().get_vocab().contains_key(text) {
                inner
                    .add_tokens([AddedToken::from(text, false).normalized(false)])
                    .map_err(failed)?;
            }
            let id = inner.token_to_id(text).expect("it was added");
            // A byte-level decoder takes some letters, such as é, for the bytes that they stand for
            // in its vocabulary.
            let decoded = inner.decode(&[id], false).map_err(failed)?;
            ensure!(
                decoded.trim() == text.trim(),
                "this tokenizer would decode the token {text:?} as {decoded:?}; spell it in ASCII"
            );
            // transformers takes the added tokens from this list, where the settings have one.
            if let Some(Value::Object(list)) = settings.0.get_mut("added_tokens_decoder") {
                let added = inner.get_added_vocabulary().get_added_tokens_decoder();
                let entry = json!(added.get(&id));
                list.entry(id.to_string()).or_insert(entry);
            }
            ids.push(id);
        }
        self.json = inner.to_string(false).map_err(failed)?.into();
        self.adjusted = false;
        self.inner = Arc::new(inner);
        self.settings = settings.into();
        // The companion files describe the old vocabulary.
        self.files = None;
        Ok(ids)
    }

    /// The model's chat template, if it has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The template that serves a conversation with or without tools.
    pub(crate) fn template_for(&self, has_tools: bool) -> Option<&ChatTemplate> {
        let template = self.template()?;
        let for_tools = template.tool_template().filter(|_| has_tools);
        for_tools.or(Some(template))
    }

    /// The same tokenizer with another chat template.
    pub fn with_template(mut self, template: ChatTemplate) -> Self {
        self.template = Some(template);
        self
    }

    /// The names and texts of the special tokens, such as `eos_token`, which templates refer to.
    pub(super) fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        settings::named_tokens(&self.settings)
            .filter_map(|(name, token)| Some((name, settings::token_text(token)?)))
    }

    pub(crate) fn special_id(&self, name: &str) -> Option<u32> {
        self.special_tokens()
            .find(|(other, _)| *other == name)
            .and_then(|(_, text)| self.inner.token_to_id(text))
    }

    /// Names the end token, where only the model's config knows it.
    pub(crate) fn default_end_token(&mut self, id: Option<u32>) {
        if self.special_id("eos_token").is_none()
            && let Some(text) = id.and_then(|id| self.inner.id_to_token(id))
        {
            Arc::make_mut(&mut self.settings).set("eos_token", text);
        }
    }

    /// The ids that [`Tokenizer::encode`] puts before and after any text.
    pub(crate) fn wrapping(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let encoding = self.inner.encode("a", true).map_err(failed)?;
        let ids = encoding.get_ids();
        let added = encoding.get_special_tokens_mask();
        let before = added.iter().take_while(|&&flag| flag == 1).count();
        let from_end = added[before..].iter().rev();
        let after = from_end.take_while(|&&flag| flag == 1).count();
        Ok((ids[..before].to_vec(), ids[ids.len() - after..].to_vec()))
    }

    /// The spelling of an added token, such as `<|im_end|>`, unless it is only white space.
    pub(crate) fn marker(&self, id: u32) -> Option<&str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let text = added.get(&id)?.content.as_str();
        (!text.trim().is_empty()).then_some(text)
    }

    /// The markers that `text` spells, in order.
    pub(crate) fn markers_in(&self, text: &str) -> Vec<u32> {
        let mut ids = self.encode_plain(text).unwrap_or_default();
        ids.retain(|&id| self.marker(id).is_some_and(|marker| text.contains(marker)));
        ids
    }

    /// The spellings of the special tokens, which decoding drops.
    pub(crate) fn special_spellings(&self) -> Vec<&str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let special = added.values().filter(|token| token.special);
        special.map(|token| token.content.as_str()).collect()
    }

    /// The id of `tag`, if it is a special token.
    pub(crate) fn special_token_id(&self, tag: &str) -> Option<u32> {
        let is_special = self.inner.get_added_vocabulary().is_special_token(tag);
        self.inner.token_to_id(tag).filter(|_| is_special)
    }

    /// The ids of a text that a model is to go on from. Unlike [`Tokenizer::encode`], it adds no
    /// end token, and no start token to a text that has its own.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let (start, _) = self.wrapping()?;
        let ids = self.encode_long(text)?;
        if ids.starts_with(&start) {
            return Ok(ids);
        }
        Ok([start, ids].concat())
    }

    /// The ids of `text` in the middle of another: without the space that some tokenizers put at a
    /// text's start.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        // The first of these that does not merge with the text will do.
        for before in ["\n", "0", "a"] {
            let joined = self.encode_long(&format!("{before}{text}"))?;
            if let Some(ids) = joined.strip_prefix(&self.encode_plain(before)?[..]) {
                return Ok(ids.to_vec());
            }
        }
        self.encode_long(text)
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Tokenizer")
            .field("folder", &self.files.as_ref().map(|files| &files.path))
            .finish_non_exhaustive()
    }
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    invalid!("the tokenizer failed: {error}")
}
