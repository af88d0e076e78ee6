//! Log-probabilities in the two shapes that OpenAI gives them.

use std::sync::Arc;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::reply::Endpoint;
use crate::generate::{TokenScore, Vocabulary};

/// A token of a reply. Nothing predicts a prompt's first token, so that has no score.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) token: u32,
    pub(super) score: Option<TokenScore>,
    /// The characters before it in its choice.
    pub(super) offset: usize,
}

/// The `logprobs` of a choice. Each token's JSON is made as it is written, since a tree of all of
/// them would take twenty times the memory of the reply.
pub(super) struct Logprobs {
    pub(super) endpoint: Endpoint,
    pub(super) tokens: Vec<Listed>,
    pub(super) vocabulary: Arc<Vocabulary>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let tokens = self.tokens.iter();
        let scores = tokens.clone().map(|listed| listed.score.as_ref());
        let mut map = serializer.serialize_map(None)?;
        if self.endpoint == Endpoint::Chat {
            let content = scores.flatten().map(|score| self.chat_entry(score));
            map.serialize_entry("content", &List(content))?;
            map.serialize_entry("refusal", &())?;
        } else {
            let spellings = tokens.clone().map(|listed| self.spelling(listed.token));
            let own = scores.clone().map(|score| Some(json!(score?.log_prob)));
            let top = scores.map(|score| Some(self.by_spelling(score?)));
            map.serialize_entry("tokens", &List(spellings))?;
            map.serialize_entry("token_logprobs", &List(own))?;
            map.serialize_entry("top_logprobs", &List(top))?;
            map.serialize_entry("text_offset", &List(tokens.map(|listed| listed.offset)))?;
        }
        map.end()
    }
}

impl Logprobs {
    fn chat_entry(&self, score: &TokenScore) -> Value {
        let entry = |token: u32, log_prob: f32| {
            let bytes = self.vocabulary.bytes(token);
            json!({"token": self.spelling(token), "logprob": log_prob, "bytes": bytes})
        };
        let mut own = entry(score.token, score.log_prob);
        let top = score.likeliest.iter();
        let top = top.map(|other| entry(other.token, other.log_prob));
        own["top_logprobs"] = top.collect();
        own
    }

    /// A token and the likeliest ones at its position. Two tokens may have one spelling, and the likelier keeps it.
    fn by_spelling(&self, score: &TokenScore) -> Map<String, Value> {
        let mut all = Map::new();
        for other in &score.likeliest {
            all.entry(self.spelling(other.token))
                .or_insert(json!(other.log_prob));
        }
        all.entry(self.spelling(score.token))
            .or_insert(json!(score.log_prob));
        all
    }

    /// A part of a character is written as `bytes:\xe2\x80`.
    fn spelling(&self, token: u32) -> String {
        let bytes = self.vocabulary.bytes(token);
        match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => format!("bytes:{}", bytes.escape_ascii()),
        }
    }
}

/// Serializes an iterator's items without collecting them.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
