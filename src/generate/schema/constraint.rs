//! The hook that holds an answer to a schema, once the model has finished any reasoning.

use std::sync::{Mutex, PoisonError};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::compile::{JsonSchema, refusal};
use super::reasoning::Stage;
use super::sets::Scanner;
use crate::error::{Result, ensure};
use crate::generate::request::{LogitsHook, Request};

impl Request {
    /// Makes the answer JSON that fits `schema`, which must be compiled for the same model. A
    /// reasoning model may reason first, and [`Completion::content`](crate::Completion::content) is
    /// then the JSON alone. The answer ends where the JSON does, whatever `ignore_eos` says.
    /// `max_tokens` and stop texts can still end it early.
    pub fn with_schema(mut self, schema: &JsonSchema) -> Self {
        self.config.ignore_eos = false;
        let stage = match &schema.reasoning {
            Some(reasoning) => reasoning.first_stage(&self.prompt),
            None => Stage::Answer,
        };
        self.with_hook(Constraint {
            schema: schema.clone(),
            stage,
            scanner: Scanner::new(schema.sets.clone()),
            matchers: Mutex::default(),
        })
    }
}

struct Constraint {
    schema: JsonSchema,
    stage: Stage,
    scanner: Scanner,
    /// One for each of the schema's grammars that the answer so far fits. They are copied when the
    /// first token is chosen, so that a waiting request holds none. The lock only makes them `Sync`.
    matchers: Mutex<Vec<Matcher>>,
}

impl LogitsHook for Constraint {
    fn apply(&mut self, answer: &[u32], logits: &mut [f32]) -> Result<()> {
        ensure!(
            self.schema.vocab_size == logits.len(),
            "the schema was compiled for another model"
        );
        let matchers = self.matchers.get_mut();
        let matchers = matchers.unwrap_or_else(PoisonError::into_inner);
        let reasoning = self.schema.reasoning.as_deref();
        if let Some(&last) = answer.last() {
            let was_opening = matches!(self.stage, Stage::Opening(_));
            if let Some(reasoning) = reasoning {
                reasoning.advance(&mut self.stage, last);
            }
            match self.stage {
                Stage::Answer => {
                    consume(matchers, last)?;
                    if let Some(matcher) = matchers.first() {
                        let tokens = matcher.tok_env().map_err(refusal)?;
                        self.scanner.read(tokens.tok_trie().token(last));
                    }
                }
                // `<` may start a tool call as well as the reasoning.
                Stage::Opening(_) => matchers.retain_mut(|own| own.consume_token(last).is_ok()),
                _ if was_opening => *matchers = self.schema.matchers(),
                _ => {}
            }
        } else {
            *matchers = self.schema.matchers();
        }

        let mut allowed = SimpleVob::alloc(logits.len());
        if !matches!(self.stage, Stage::Reasoning(_) | Stage::Closing(_)) {
            for matcher in matchers {
                let mut mask = matcher.compute_mask_or_eos().map_err(refusal)?;
                self.scanner.rule_out(matcher, &mut mask)?;
                allowed.or(&mask);
            }
        }
        if let Some(reasoning) = reasoning {
            reasoning.allow(&mut self.stage, logits, &mut allowed);
        }
        for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                if bits >> bit & 1 == 0 {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        Ok(())
    }
}

/// Keeps the matchers that accept `token`. At least one must.
fn consume(matchers: &mut Vec<Matcher>, token: u32) -> Result<()> {
    let mut failure = None;
    matchers.retain_mut(|matcher| {
        failure = matcher.consume_token(token).err();
        failure.is_none()
    });
    match failure {
        Some(error) if matchers.is_empty() => Err(refusal(error)),
        _ => Ok(()),
    }
}
