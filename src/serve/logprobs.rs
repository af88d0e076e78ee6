//! Log-probabilities in the two shapes that OpenAI gives them.

use serde_json::{Map, Value, json};

use crate::generate::{TokenScore, Vocabulary};

/// A token of a reply. Nothing predicts a prompt's first token, so that has no score.
pub(super) struct Listed {
    pub(super) token: u32,
    pub(super) score: Option<TokenScore>,
    /// The characters before it in its choice.
    pub(super) offset: usize,
}

/// For `/v1/chat/completions`.
pub(super) fn for_chat(tokens: &[Listed], vocabulary: &Vocabulary) -> Value {
    let entry = |token: u32, log_prob: f32| {
        let bytes = vocabulary.bytes(token);
        json!({"token": spelling(bytes), "logprob": log_prob, "bytes": bytes})
    };
    let mut content = Vec::new();
    for score in tokens.iter().filter_map(|listed| listed.score.as_ref()) {
        let rivals = score.likeliest.iter();
        let mut own = entry(score.token, score.log_prob);
        own["top_logprobs"] = rivals
            .map(|rival| entry(rival.token, rival.log_prob))
            .collect();
        content.push(own);
    }
    json!({"content": content, "refusal": null})
}

/// For `/v1/completions`, where a token is always listed beside its rivals.
pub(super) fn for_text(tokens: &[Listed], vocabulary: &Vocabulary) -> Value {
    let spelled = |token: u32| spelling(vocabulary.bytes(token));
    let top = |score: &TokenScore| {
        // Two tokens may have one spelling, and the likelier keeps it.
        let mut all = Map::new();
        for rival in &score.likeliest {
            all.entry(spelled(rival.token))
                .or_insert(json!(rival.log_prob));
        }
        all.entry(spelled(score.token))
            .or_insert(json!(score.log_prob));
        all
    };
    let scores = || tokens.iter().map(|listed| listed.score.as_ref());
    json!({
        "tokens": Vec::from_iter(tokens.iter().map(|listed| spelled(listed.token))),
        "token_logprobs": Vec::from_iter(scores().map(|score| Some(score?.log_prob))),
        "top_logprobs": Vec::from_iter(scores().map(|score| score.map(top))),
        "text_offset": Vec::from_iter(tokens.iter().map(|listed| listed.offset)),
    })
}

/// A part of a character is written as `bytes:\xe2\x80`.
fn spelling(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}
