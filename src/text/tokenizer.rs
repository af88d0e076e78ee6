//! A model's `tokenizer.json`, with the special tokens and the template that come with it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, Offsets, PostProcessorWrapper,
    PreTokenizerWrapper, TokenizerImpl,
};

use super::settings::{self, SETTINGS};
use super::template::ChatTemplate;
use crate::error::{At, Error, Result, ensure, invalid};
use crate::files;
use crate::formats::gguf::GgufFile;
use crate::formats::{Checkpoint, Source, TOKENIZER_FILES};
use crate::hub::Repository;
use crate::json::Fields;
use crate::watcher::Watcher;

const VOCABULARY: &str = "tokenizer.json";
/// Files that other tools may need, and so are copied with a saved model.
const COMPANIONS: [&str; 4] = [
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
];

/// Nearly every model's tokenizer. Parsing it as such skips the copies that the library makes to
/// tell the kinds apart.
type Bpe = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// Turns text into token ids and back.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) inner: Arc<tokenizers::Tokenizer>,
    /// `tokenizer.json` as it was read.
    json: Arc<str>,
    /// Whether the files beside it made `inner` differ from `json`.
    adjusted: bool,
    settings: Fields,
    folder: Option<PathBuf>,
    template: Option<ChatTemplate>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model, without its weights.
    pub fn open(source: &Source, watcher: &dyn Watcher) -> Result<Self> {
        let found = source.find(download, watcher)?;
        if let Some(path) = &found.gguf {
            let metadata = GgufFile::open(path)?.metadata;
            return Self::from_gguf(&metadata).map_err(|error| error.in_file(path));
        }
        let folder = found.folder;
        // A tokenizer may be kept under any name, outside a model's folder.
        let own_name = source.name.is_file() && !folder.join(VOCABULARY).exists();
        Self::read(
            &folder,
            &if own_name {
                source.name.clone()
            } else {
                folder.join(VOCABULARY)
            },
        )
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Self> {
        match &checkpoint.gguf {
            Some((path, metadata)) => {
                Self::from_gguf(metadata).map_err(|error| error.in_file(path))
            }
            None => Self::in_folder(&checkpoint.folder),
        }
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        Self::read(folder, &folder.join(VOCABULARY))
    }

    fn read(folder: &Path, path: &Path) -> Result<Self> {
        if !path.exists() {
            let hint = "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained(...)";
            return Err(Error::file(folder, format!("no {VOCABULARY} here; {hint}")));
        }
        let in_settings = |error: Error| error.in_file(&folder.join(SETTINGS));
        let settings = settings::read(folder)?;
        let mut tokenizer = Self::from_json(&files::read_text(path)?, settings)
            .map_err(|error| error.in_file(path))?;
        let inner = Arc::make_mut(&mut tokenizer.inner);
        tokenizer.adjusted =
            settings::apply(inner, &tokenizer.settings, folder).map_err(in_settings)?;
        tokenizer.template =
            ChatTemplate::in_folder(folder, &tokenizer.settings).map_err(in_settings)?;
        tokenizer.folder = Some(folder.to_owned());
        Ok(tokenizer)
    }

    /// The tokenizer for a model under the adapter in `folder`. Trainers leave a template there, or
    /// a whole tokenizer with new tokens.
    pub(crate) fn for_adapter(&self, folder: &Path) -> Result<Self> {
        let mut tokenizer = if folder.join(VOCABULARY).exists() {
            Self::in_folder(folder)?
        } else {
            let own = settings::read(folder)?;
            let template = ChatTemplate::in_folder(folder, &own);
            let mut settings = self.settings.clone();
            for (name, token) in settings::named_tokens(&own) {
                if settings::token_text(token)
                    .is_some_and(|text| self.inner.token_to_id(text).is_some())
                {
                    settings.set(name, token.clone());
                }
            }
            Self {
                template: template.map_err(|error| error.in_file(&folder.join(SETTINGS)))?,
                settings,
                ..self.clone()
            }
        };
        tokenizer.template = tokenizer.template.or(self.template.clone());
        Ok(tokenizer)
    }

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
    pub(crate) fn description(&self) -> Result<Value> {
        serde_json::to_value(&*self.inner).map_err(|error| failed(error.into()))
    }

    /// This tokenizer as `tokenizer.json` alone describes it.
    pub(crate) fn unadjusted(self) -> Result<Self> {
        if !self.adjusted {
            return Ok(self);
        }
        Ok(Self {
            folder: self.folder,
            template: self.template,
            ..Self::from_json(&self.json, self.settings)?
        })
    }

    /// Whether the settings list chat templates by name, and none as the default.
    pub(crate) fn lacks_default_template(&self) -> bool {
        self.template.is_none() && self.settings.is_on("chat_template")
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
            settings,
            folder: None,
            template: None,
        })
    }

    /// The ids of `text`, with the special tokens that the tokenizer itself adds, such as a start
    /// token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self
            .inner
            .encode_fast(text, true)
            .map_err(failed)?
            .get_ids()
            .to_vec())
    }

    /// The ids of `text` and nothing else.
    pub(crate) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self
            .inner
            .encode_fast(text, false)
            .map_err(failed)?
            .get_ids()
            .to_vec())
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

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        self.inner
            .get_vocab(true)
            .into_values()
            .max()
            .map_or(0, |id| id as usize + 1)
    }

    /// No token stands for more bytes than this.
    pub(crate) fn longest_token(&self) -> usize {
        let tokens = self.inner.get_vocab(true).into_keys();
        tokens.map(|token| token.len()).max().unwrap_or(0)
    }

    /// Makes each of `tokens` one token wherever it appears in a text, and returns their ids. One
    /// that the vocabulary has already keeps its id. A model needs rows for the new ids: see
    /// `Pretrained::add_tokens`.
    pub fn add_tokens(&mut self, tokens: &[impl AsRef<str>]) -> Result<Vec<u32>> {
        let mut inner = (*self.inner).clone();
        let mut settings = self.settings.clone();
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
                let entry = json!(
                    inner
                        .get_added_vocabulary()
                        .get_added_tokens_decoder()
                        .get(&id)
                );
                list.entry(id.to_string()).or_insert(entry);
            }
            ids.push(id);
        }
        self.json = inner.to_string(false).map_err(failed)?.into();
        self.adjusted = false;
        self.inner = Arc::new(inner);
        self.settings = settings;
        // The companion files describe the old vocabulary.
        self.folder = None;
        Ok(ids)
    }

    /// The model's chat template, if it has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The template that serves a conversation with or without tools.
    pub(crate) fn template_for(&self, has_tools: bool) -> Option<&ChatTemplate> {
        Some(self.template()?.choose(has_tools))
    }

    /// The same tokenizer with another chat template.
    pub fn with_template(self, template: ChatTemplate) -> Self {
        Self {
            template: Some(template),
            ..self
        }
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
        if let Some(text) = id
            .filter(|_| self.special_id("eos_token").is_none())
            .and_then(|id| self.inner.id_to_token(id))
        {
            self.settings.set("eos_token", text);
        }
    }

    /// The ids that [`Tokenizer::encode`] puts before and after any text.
    pub(crate) fn wrapping(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let encoding = self.inner.encode("a", true).map_err(failed)?;
        let ids = encoding.get_ids();
        let added = encoding.get_special_tokens_mask();
        let before = added.iter().take_while(|&&flag| flag == 1).count();
        let after = added[before..]
            .iter()
            .rev()
            .take_while(|&&flag| flag == 1)
            .count();
        Ok((ids[..before].to_vec(), ids[ids.len() - after..].to_vec()))
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        if self.adjusted {
            let json = self.inner.to_string(false).map_err(failed)?;
            files::write(&folder.join(VOCABULARY), json)?;
        } else {
            files::write(&folder.join(VOCABULARY), &*self.json)?;
        }
        let mut settings = self.settings.clone();
        if settings.get("tokenizer_class").is_none() {
            settings.set("tokenizer_class", "PreTrainedTokenizerFast");
        }
        if let Some(template) = &self.template {
            template.write(folder)?;
            // Older tools read the template only from here. A list of named templates stays as it
            // is.
            if !matches!(settings.get("chat_template"), Some(Value::Array(_))) {
                settings.set("chat_template", template.source());
            }
        }
        files::write_json(&folder.join(SETTINGS), &settings.0)?;
        for name in COMPANIONS {
            if let Some(path) = self
                .folder
                .as_ref()
                .map(|original| original.join(name))
                .filter(|path| path.exists())
            {
                files::write(&folder.join(name), std::fs::read(&path).at(&path)?)?;
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Tokenizer")
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}

/// Fetches the files of a tokenizer.
fn download(repository: &mut dyn Repository) -> Result<()> {
    repository.required(VOCABULARY)?;
    repository.optional(&TOKENIZER_FILES)
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    invalid!("the tokenizer failed: {error}")
}
