//! A key in filler, and the question.

use crate::pretrained::Pretrained;

const OPENING: &str = "This text holds a secret number. Keep it in mind.";
/// What comes before the key. Without the `#`, a base model goes on to say what a pass key is, and
/// not which.
const CUE: &str = " The pass key is #";
const FILLER: [&str; 4] = [
    " The river runs to the sea.",
    " The mill wheel turns.",
    " Clouds pass over the hill.",
    " The day goes on.",
];
const QUESTION: &str = "\nWhat is the pass key?";

impl Pretrained {
    pub(super) fn passkey_prompt(
        &self,
        key: &str,
        sentences: usize,
        depth: f64,
        chat: bool,
    ) -> crate::Result<Vec<u32>> {
        let filler = |range: std::ops::Range<usize>| {
            range.map(|i| FILLER[i % FILLER.len()]).collect::<String>()
        };
        let at = (sentences as f64 * depth).round() as usize;
        let text = format!(
            "{OPENING}{}{CUE}{key}.{}{QUESTION}",
            filler(0..at),
            filler(at..sentences)
        );
        if chat {
            self.prompt(&text, None)
        } else {
            self.tokenizer.encode(&format!("{text}{CUE}"))
        }
    }

    /// The prompt with the most filler that fits in `limit` tokens.
    pub(super) fn longest_passkey_prompt(
        &self,
        key: &str,
        limit: usize,
        depth: f64,
        chat: bool,
    ) -> crate::Result<Vec<u32>> {
        let prompt = |sentences| self.passkey_prompt(key, sentences, depth, chat);
        let bare = prompt(0)?.len();
        let per_round = prompt(FILLER.len())?.len().saturating_sub(bare).max(1);
        let mut sentences = (limit.saturating_sub(bare) / per_round + 1) * FILLER.len();
        loop {
            let tokens = prompt(sentences)?;
            if tokens.len() <= limit || sentences == 0 {
                return Ok(tokens);
            }
            sentences -= 1;
        }
    }
}
