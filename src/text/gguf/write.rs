//! From a tokenizer to a file's keys. They are read back as llama.cpp would read them, and must then
//! give the same tokens.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::prompting::preamble;
use super::sentencepiece::{self, SPACE};
use super::split::{Split, steps_of};
use super::vocabulary::{
    ADDS_END, ADDS_SPACE, ADDS_START, BYTE_LEVEL, COMPOSES, GEMMA4, MERGES, MODEL, NAME, PADDING,
    SCORES, SENTENCEPIECE, SPLIT, START, TEMPLATE, TOKENS, TOOL_TEMPLATE, TYPES, TokenType,
    UNKNOWN,
};
use crate::error::{Error, Result, ensure, excerpt, invalid};
use crate::formats::gguf::Metadata;
use crate::text::{ChatTemplate, Message, RecordFormat, Role, Tokenizer, jinja};
use crate::watcher::Watcher;

/// Texts on which tokenizers tend to differ.
const PROBES: [&str; 8] = [
    "Hello world",
    " a leading space, and a trailing one ",
    "  two,   three and      six spaces",
    "Lines\n\n\nand\ttabs\r\n    indented\n",
    "I'm sure THEY'LL say it's 1234567 or 3.14, x2",
    "Café, naïve, Ｆｕｌｌ ﬁ ½ İ",
    "日本語, Привет, 🦀🙂",
    "fn main() { a[0] += b::c(\"d\"); } // <p>",
];

fn refuse(cause: impl std::fmt::Display) -> Error {
    invalid!("llama.cpp would run this tokenizer differently: {cause}")
}

impl Tokenizer {
    /// Adds the keys for a model with `vocab_size` rows, but for those of the end tokens. Returns
    /// the token that llama.cpp and Ollama will put before every prompt, if any.
    pub(crate) fn to_gguf(
        &self,
        vocab_size: usize,
        format: &RecordFormat,
        metadata: &mut Metadata,
        watcher: &dyn Watcher,
    ) -> Result<Option<String>> {
        let model = json!(self.inner.get_model());
        if model["type"] != "BPE" {
            return Err(refuse(format_args!("it is {}, not BPE", model["type"])));
        }
        // Only added tokens may lie past the model's rows, as those for images do.
        let own_size = model["vocab"].as_object().map_or(0, |vocab| vocab.len());
        ensure!(
            own_size <= vocab_size,
            "the tokenizer has {own_size} tokens, but the model has only {vocab_size}; do they match?"
        );
        let merges = merges_of(&model);
        let is_sentencepiece = model["byte_fallback"] == true;
        self.describe_tokens(vocab_size, is_sentencepiece, metadata);
        if is_sentencepiece {
            self.describe_sentencepiece(&merges, vocab_size, metadata)?;
        } else {
            self.describe_byte_level(&model, &merges, metadata)?;
        }
        self.describe_normalizer(metadata)?;
        let theirs = Self::from_gguf(&metadata.read_back()?)?;
        self.check_same_tokens(&theirs, &model, vocab_size)?;
        let added_start = self.describe_special_tokens(vocab_size, metadata, watcher)?;
        if let Some(template) = self.template() {
            let source = |template| preamble(format) + &self.with_tokens_set(template);
            metadata.text(TEMPLATE, &source(template));
            if let Some(for_tools) = template.tool_template() {
                metadata.text(TOOL_TEMPLATE, &source(for_tools));
            }
        }
        Ok(added_start)
    }

    fn describe_tokens(&self, vocab_size: usize, is_sentencepiece: bool, metadata: &mut Metadata) {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut texts = Vec::new();
        let mut types = Vec::new();
        for id in 0..vocab_size as u32 {
            let text = self.inner.id_to_token(id);
            let kind = match (&text, added.get(&id)) {
                (None, _) => TokenType::Unused,
                (_, Some(token)) if token.special => TokenType::Special,
                (Some(text), _) if is_sentencepiece && sentencepiece::is_byte(text) => {
                    TokenType::Byte
                }
                // llama.cpp would print an added token's marks, and not the spaces that they stand for.
                (Some(text), Some(_)) if is_sentencepiece && text.contains(SPACE) => {
                    TokenType::Normal
                }
                (_, Some(_)) => TokenType::Added,
                (_, None) => TokenType::Normal,
            };
            texts.push(text.unwrap_or_else(|| format!("[PAD{id}]")));
            types.push(kind as i32);
        }
        // llama.cpp strips after tokens by the model's name, and then looks these four up.
        let has = |text: &str| texts.iter().any(|own| own == text);
        let has_phi3_tokens = has("<unk>") && has("<s>") && has("</s>") && has("<|endoftext|>");
        if has_phi3_tokens && added.values().any(|token| token.rstrip) {
            metadata.text(NAME, "Phi-3");
        }
        metadata.set(TOKENS, texts);
        metadata.set(TYPES, types);
    }

    fn describe_byte_level(
        &self,
        model: &Value,
        merges: &[[&str; 2]],
        metadata: &mut Metadata,
    ) -> Result<()> {
        let pre_tokenizer = json!(self.inner.get_pre_tokenizer());
        let Some(split) = Split::matching(&pre_tokenizer, model["ignore_merges"] == true) else {
            return Err(refuse(format_args!(
                "it has no name for the pre_tokenizer {}",
                excerpt(pre_tokenizer)
            )));
        };
        metadata.text(MODEL, BYTE_LEVEL);
        metadata.text(SPLIT, split.names[0]);
        let merges = merges.iter().map(|pair| pair.join(" "));
        metadata.set(MERGES, Vec::from_iter(merges));
        Ok(())
    }

    fn describe_sentencepiece(
        &self,
        merges: &[[&str; 2]],
        vocab_size: usize,
        metadata: &mut Metadata,
    ) -> Result<()> {
        let made_by = |pair: &[&str; 2]| self.inner.token_to_id(&pair.concat());
        let made = merges.iter().filter_map(made_by);
        let first = self.spelled_out("a")?.into_iter().next();
        // Without a token for the mark, it comes as bytes.
        let adds_space = first.is_some_and(|text| text.starts_with(SPACE) || text == "<0xE2>");
        if metadata.read_back()?.text("general.architecture")? == Some(GEMMA4) {
            metadata.text(MODEL, GEMMA4);
            metadata.set(
                MERGES,
                Vec::from_iter(merges.iter().map(|pair| pair.join(" "))),
            );
        } else {
            metadata.text(MODEL, SENTENCEPIECE);
            metadata.text(SPLIT, "default");
        }
        metadata.set(SCORES, sentencepiece::scores(made, vocab_size));
        metadata.set(ADDS_SPACE, adds_space);
        Ok(())
    }

    /// llama.cpp changes nothing in a text but SentencePiece's spaces, and accents under NFC.
    fn describe_normalizer(&self, metadata: &mut Metadata) -> Result<()> {
        let normalizer = json!(self.inner.get_normalizer());
        for step in steps_of(&normalizer, "normalizers") {
            match step["type"].as_str() {
                None => {}
                Some("Prepend") if step["prepend"] == SPACE => {}
                Some("Replace") if step["pattern"]["String"] == " " => {}
                Some("NFC") => metadata.set(COMPOSES, true),
                Some(kind) => return Err(refuse(format_args!("it has no normalizer {kind}"))),
            }
        }
        Ok(())
    }

    /// `theirs` tokenizes as llama.cpp would.
    fn check_same_tokens(&self, theirs: &Self, model: &Value, vocab_size: usize) -> Result<()> {
        let mut probes = Vec::from_iter(PROBES.map(str::to_owned));
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        for id in 0..vocab_size as u32 {
            let text = added.get(&id).map(|token| &token.content);
            if let Some(text) = text.filter(|text| !text.contains(SPACE)) {
                probes.push(format!("a{text}b {text} c\n{text}\n"));
            }
        }
        // The tokens that the two may reach by different ways.
        let their_model = json!(theirs.inner.get_model());
        let own_merges: HashSet<_> = merges_of(model).into_iter().collect();
        let mut doubtful = Vec::new();
        for pair in merges_of(&their_model) {
            if !own_merges.contains(&pair) {
                doubtful.extend(theirs.inner.token_to_id(&pair.concat()));
            }
        }
        if model["ignore_merges"] != their_model["ignore_merges"] {
            doubtful = (0..vocab_size as u32).collect();
        }
        for id in doubtful {
            probes.push(theirs.decode(&[id])?);
        }

        for probe in probes {
            let [own, other] = [self, theirs].map(|tokenizer| tokenizer.spelled_out(&probe));
            let (own, other) = (own?, other?);
            if own != other {
                let same = own.iter().zip(&other).take_while(|(a, b)| a == b).count();
                let [own, other] = [own, other].map(|tokens| excerpt(json!(tokens[same..])));
                return Err(refuse(format_args!(
                    "in {:?} it would find {other} where this one finds {own}",
                    excerpt(probe)
                )));
            }
        }
        Ok(())
    }

    /// The tokens of `text`, as the vocabulary spells them.
    fn spelled_out(&self, text: &str) -> Result<Vec<String>> {
        let ids = self.encode_plain(text)?.into_iter();
        Ok(ids.filter_map(|id| self.inner.id_to_token(id)).collect())
    }

    /// Returns the start token, if llama.cpp is to add one.
    fn describe_special_tokens(
        &self,
        vocab_size: usize,
        metadata: &mut Metadata,
        watcher: &dyn Watcher,
    ) -> Result<Option<String>> {
        let (before, after) = self.wrapping()?;
        let start = before.first().copied().or(self.special_id("bos_token"));
        let end = Vec::from_iter(self.special_id("eos_token"));
        ensure!(
            before.len() <= 1 && (after.is_empty() || after == end),
            "llama.cpp can add one start token and the end token, but this tokenizer puts {before:?} before a text \
             and {after:?} after it"
        );
        for (key, id) in [
            (START, start),
            (UNKNOWN, self.special_id("unk_token")),
            (PADDING, self.special_id("pad_token")),
        ] {
            if let Some(id) = id.filter(|&id| (id as usize) < vocab_size) {
                metadata.set(key, id);
            }
        }

        // In llama.cpp these tokens also go around a chat, where here the template alone adds any.
        let mut adds_start = !before.is_empty();
        let mut adds_end = !after.is_empty();
        if let Ok(chat) = self.encode_chat(&[Message::new(Role::User, "a")]) {
            if adds_end || !chat.starts_with(&before) {
                watcher.note(
                    "warning: the tokenizer puts a token around plain text that the chat template does not; the \
                     file follows the template",
                );
            }
            adds_start &= chat.starts_with(&before);
            adds_end = false;
        }
        metadata.set(ADDS_START, adds_start);
        metadata.set(ADDS_END, adds_end);
        Ok(start
            .filter(|_| adds_start)
            .and_then(|id| self.inner.id_to_token(id)))
    }

    /// llama.cpp gives a template no token but the start and the end, and makes up a start token
    /// where there is none. So the template sets what it needs.
    fn with_tokens_set(&self, template: &ChatTemplate) -> String {
        let mut tokens = Vec::from_iter(self.special_tokens());
        tokens.retain(|(name, _)| !["bos_token", "eos_token"].contains(name));
        if self.special_id("bos_token").is_none() {
            tokens.push(("bos_token", ""));
        }
        let mut source = String::new();
        for (name, text) in tokens {
            if template.mentions(name) {
                source += &format!("{{% set {name} = {} %}}\n", jinja::literal(&text.into()));
            }
        }
        source + template.source()
    }
}

/// The pairs in the `model` of a `tokenizer.json`.
fn merges_of(model: &Value) -> Vec<[&str; 2]> {
    let merges = model["merges"].as_array().into_iter().flatten();
    merges
        .filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?]))
        .collect()
}
