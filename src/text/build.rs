//! Making a tokenizer for a model that is trained from scratch.

use serde_json::{Map, Value, json};
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::settings::byte_level_step;
use super::tokenizer::{Tokenizer, failed};
use crate::error::{Result, ensure};
use crate::json::Fields;

const END: &str = "<|endoftext|>";

impl Tokenizer {
    /// One token per byte, with the byte's value as its id, and an end token as 256.
    pub fn bytes() -> Result<Self> {
        // The byte-level alphabet keeps printable bytes as they are, and moves the others to U+0100
        // and up.
        let mut moved = '\u{100}'..;
        let mut vocab = Map::new();
        for byte in 0..=u8::MAX {
            let symbol = match byte {
                33..=126 | 161..=172 | 174.. => char::from(byte),
                _ => moved.next().expect("there are enough characters"),
            };
            vocab.insert(symbol.into(), byte.into());
        }
        vocab.insert(END.to_owned(), 256.into());
        let mut description = byte_level(vocab);
        description["added_tokens"] = json!([{
            "id": 256, "content": END, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }]);
        Self::from_json(&description.to_string(), settings()?)
    }

    /// Learns byte-level BPE from `texts`, with at most `vocab_size` tokens, the end token
    /// included.
    pub fn train_bpe(texts: &[String], vocab_size: usize) -> Result<Self> {
        ensure!(
            (257..=1 << 20).contains(&vocab_size),
            "a BPE vocabulary holds 257 to 1048576 tokens, not {vocab_size}"
        );
        let mut tokenizer: tokenizers::Tokenizer =
            byte_level(Map::new()).to_string().parse().map_err(failed)?;
        let trainer = BpeTrainer::builder()
            .vocab_size(vocab_size)
            .show_progress(false)
            .initial_alphabet(ByteLevel::alphabet().into_iter().collect())
            .special_tokens(vec![tokenizers::AddedToken::from(END, true)]);
        tokenizer
            .train(&mut TrainerWrapper::from(trainer.build()), texts.iter())
            .map_err(failed)?;
        Self::from_json(&tokenizer.to_string(false).map_err(failed)?, settings()?)
    }
}

fn byte_level(vocab: Map<String, Value>) -> Value {
    let step = byte_level_step(true);
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": step, "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

fn settings() -> Result<Fields> {
    Fields::from_json(json!({"eos_token": END, "clean_up_tokenization_spaces": false}))
}
