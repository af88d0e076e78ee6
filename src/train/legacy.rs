//! What a run's format version decides. A run keeps the version that it began with, and so goes on
//! with the data, the tokenizer and the plan that it had.

use crate::data::Rules;

/// The version of a new run.
pub(super) const VERSION: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct RunFormat {
    pub(super) data_rules: Rules,
    /// Whether the tokenizer gets the adjustments that transformers makes to it.
    pub(super) adjusts_tokenizer: bool,
    /// Whether an adapter trains the template's tokens if the model has not learnt them.
    pub(super) trains_template_tokens: bool,
    /// Whether the starting loss decides how far answers are packed.
    pub(super) paces_answers: bool,
    /// Whether `latest.json` records the result.
    pub(super) records_result: bool,
    pub(super) least_eval_every: usize,
    /// Whether the chat template is read as it is today.
    pub(super) has_current_template: bool,
    /// Whether the starting weights are known by all their values, and not by a sample.
    pub(super) hashes_all_weights: bool,
    /// Whether a record that is longer than `seq_len` is truncated.
    pub(super) truncates: bool,
    /// Whether records that are trained on, now or earlier, are kept out of validation.
    pub(super) separates_validation: bool,
    /// Whether a prefix is shared between all the examples of a batch, and not only within a pair. That
    /// also decides what a dropout mask follows from.
    pub(super) shares_prefixes: bool,
    /// Whether the kind of the answers decides the held-out records, the pace and the result's labels.
    pub(super) knows_answer_kinds: bool,
    /// Whether self-extend can have a saturation group.
    pub(super) saturates_far_keys: bool,
    /// Validation is scored in up to this many parts, whose spread shows how far its loss can be
    /// trusted. With one part, the result is always the last step.
    pub(super) most_valid_parts: usize,
}

impl RunFormat {
    pub(super) fn of(version: u32) -> Self {
        Self {
            data_rules: match version {
                1 => Rules::Version1,
                2 => Rules::Version2,
                _ => Rules::Current,
            },
            adjusts_tokenizer: version >= 2,
            trains_template_tokens: version >= 2,
            paces_answers: version >= 2,
            records_result: version >= 2,
            least_eval_every: if version >= 2 { 1 } else { 10 },
            has_current_template: version >= 3,
            hashes_all_weights: version >= 3,
            truncates: version < 3,
            separates_validation: version >= 3,
            shares_prefixes: version >= 3,
            knows_answer_kinds: version >= 3,
            saturates_far_keys: version >= 3,
            most_valid_parts: if version >= 3 { 32 } else { 1 },
        }
    }
}
