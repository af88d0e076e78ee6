//! The requests of `/v1/completions`.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::choice::Choice;
use super::config::MOST_CHOICES;
use super::error::ApiResult;
use super::model::ServedModel;
use super::options::Options;
use super::reply::{Endpoint, Prepared, Reply};
use crate::error::{Result, ensure, invalid};
use crate::generate::JsonSchema;
use crate::json::Fields;
use crate::model::checked_id;

const FIELDS: [&str; 3] = ["prompt", "echo", "best_of"];
/// OpenAI's default for `max_tokens` here.
const USUAL_TOKENS: usize = 16;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub(super) fn prepare(fields: &Fields, model: &Arc<ServedModel>) -> ApiResult<Prepared> {
    let mut options = Options::read(fields, &FIELDS, model)?;
    // A completion has no field for reasoning, so all of its text must fit the schema.
    options.schema = options.schema.map(JsonSchema::without_reasoning);
    if fields.get("logprobs").is_some_and(|value| *value != false) {
        options.ask_logprobs(fields, "logprobs")?;
    }
    if fields.count("best_of")? > Some(options.n) {
        let reason = "answers are not ranked; use \"n\"";
        return Err(fields.refuse("best_of", reason).into());
    }
    let echo = fields.flag("echo")?.unwrap_or(false);
    let scores_prompt = echo && options.logprobs.is_some();

    // A chat model was trained on its labels in a chat.
    let is_plain = options.schema.is_none() && !echo && !model.pretrained.tokenizer.is_for_chat();
    let labels = model.labels()?.filter(|_| is_plain);

    let mut requests = Vec::new();
    let mut choices = Vec::new();
    let mut listed = 0;
    for prompt in prompts(fields, options.n)? {
        let tokens = tokens(&prompt, model, echo)?;
        let max_tokens =
            model.answer_length(tokens.len(), fields.count("max_tokens")?, USUAL_TOKENS)?;
        listed += max_tokens + if echo { tokens.len() } else { 0 };
        options.check_logprobs(listed)?;
        for mut request in options.requests(model, &tokens, max_tokens, requests.len()) {
            if scores_prompt {
                request = request.with_prompt_scores();
            }
            requests.push(request.with_choices(&labels));
            choices.push(if echo {
                echoing(&prompt, &tokens, model, scores_prompt)?
            } else {
                Choice::default()
            });
        }
    }
    let reply = Reply::new(Endpoint::Text, model, options, choices)?;
    Ok(Prepared { requests, reply })
}

fn prompts(fields: &Fields, n: usize) -> Result<Vec<Prompt>> {
    let value = fields.get("prompt").unwrap_or(&Value::Null);
    let prompts = match Prompt::deserialize(value) {
        Ok(only) => Ok(vec![only]),
        Err(_) => Vec::deserialize(value),
    };
    let expected = "expected a text, a list of token ids, or a list of either";
    let prompts = prompts.map_err(|_| fields.refuse("prompt", expected))?;
    ensure!(
        prompts.len() * n <= MOST_CHOICES,
        "{} answers are asked for, and the limit for one request is {MOST_CHOICES}",
        prompts.len() * n
    );
    Ok(prompts)
}

/// A model with no chat template is prompted only here, so here its text gets the format that it
/// was trained on. A text that is echoed stays as it is.
fn tokens(prompt: &Prompt, model: &ServedModel, echo: bool) -> ApiResult<Vec<u32>> {
    let tokens = match prompt {
        Prompt::Tokens(tokens) => tokens.clone(),
        Prompt::Text(text) => {
            model.check_bytes(text.len())?;
            let own = &model.pretrained;
            if own.record_format().prompt.is_some() && !own.tokenizer.is_for_chat() && !echo {
                own.prompt(text, None)?
            } else {
                own.tokenizer.encode_prompt(text)?
            }
        }
    };
    let size = model.pretrained.decoder.config().vocab_size;
    for &id in &tokens {
        checked_id(id.into(), size)?;
    }
    if tokens.is_empty() {
        return Err(invalid!("the prompt is empty").into());
    }
    Ok(tokens)
}

fn echoing(
    prompt: &Prompt,
    tokens: &[u32],
    model: &ServedModel,
    is_listed: bool,
) -> ApiResult<Choice> {
    let tokenizer = &model.pretrained.tokenizer;
    let text = match prompt {
        Prompt::Text(text) => text.clone(),
        Prompt::Tokens(tokens) => tokenizer.decode_all(tokens)?,
    };
    let mut offset = 0;
    if is_listed {
        // Counting from the end passes over a start token or a space that the tokenizer added.
        let vocabulary = model.vocabulary()?;
        let later: usize = tokens[1..]
            .iter()
            .map(|&id| vocabulary.characters(id))
            .sum();
        offset = text.chars().count().cast_signed() - later.cast_signed();
    }
    Ok(Choice::echoing(text, tokens[0], offset))
}
