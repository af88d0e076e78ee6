//! Greedy answers to the records that are scored.

use std::collections::HashMap;

use super::EvaluateConfig;
use super::questions::Questions;
use crate::data::Prompt;
use crate::error::Result;
use crate::generate::{Completion, Engine, EngineConfig, FinishReason, GenerateConfig, Request};
use crate::pretrained::Pretrained;
use crate::watcher::{Task, Watcher};

/// The default limit on an answer is never below this many tokens.
const LEAST_ROOM: usize = 64;
/// A model whose reasoning does not fit in the default limit gets this many tokens more.
const REASONING_ROOM: usize = 4096;

/// In the order of the prompts. `detail` is shown beside the progress.
pub(super) fn answer_all(
    model: &Pretrained,
    questions: &Questions,
    config: &EvaluateConfig,
    detail: &str,
    watcher: &dyn Watcher,
) -> Result<Vec<Completion>> {
    let Questions {
        prompts, builder, ..
    } = questions;
    let mut engine = Engine::new(model, EngineConfig::for_batches(config.batch_size))?;
    let usual_limit = |prompt: &Prompt| match prompt.expected {
        Some(_) => LEAST_ROOM.max(2 * prompt.expected_tokens),
        None => builder.config().max_tokens,
    };
    let request = |prompt: &Prompt, limit: usize| {
        let greedy = GenerateConfig::new()
            .with_max_tokens(limit)
            .with_stop(builder.config().stop.clone());
        builder.restrict(Request::new(prompt.tokens.clone(), greedy), &prompt.choices)
    };
    let mut running = HashMap::new();
    for (index, prompt) in prompts.iter().enumerate() {
        let limit = config.max_tokens.unwrap_or(usual_limit(prompt));
        let request = request(prompt, limit).map_err(|error| questions.at_record(prompt, error))?;
        running.insert(engine.add(request)?, index);
    }
    let mut answers = vec![Completion::default(); prompts.len()];
    while !engine.is_idle() {
        watcher.check()?;
        for update in engine.step(watcher) {
            let Some(answer) = update.outcome.transpose()? else {
                continue;
            };
            let index = running.remove(&update.id).expect("it was added here");
            let prompt = &prompts[index];
            let room = model.reach.saturating_sub(prompt.tokens.len());
            let longer = room.min(usual_limit(prompt) + REASONING_ROOM);
            let ran_out = answer.finish_reason == FinishReason::Length;
            let needs_room = ran_out && !answer.reasoning().is_empty();
            if needs_room && config.max_tokens.is_none() && answer.tokens.len() < longer {
                running.insert(engine.add(request(prompt, longer)?)?, index);
            }
            answers[index] = answer;
        }
        let done = (prompts.len() - running.len()) as u64;
        watcher.advance(Task::Generate, done, prompts.len() as u64, detail);
    }
    Ok(answers)
}
