//! The requests of `/v1/chat/completions`.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::choice::Choice;
use super::error::ApiResult;
use super::model::ServedModel;
use super::options::Options;
use super::reply::{Endpoint, Prepared, Reply};
use super::tools::Tools;
use crate::data::read_turns;
use crate::error::{Result, ensure, excerpt, invalid};
use crate::generate::{FinishReason, LogitsHook};
use crate::json::Fields;
use crate::text::{CallFormat, ChatTemplate, Conversation, Message, ReasoningParser};

const FIELDS: [&str; 9] = [
    "messages",
    "max_completion_tokens",
    "top_logprobs",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "reasoning_effort",
    "enable_thinking",
];
/// The variables of a template that other fields fill.
const OUR_VARIABLES: [&str; 4] = ["messages", "tools", "xml_tools", "add_generation_prompt"];

pub(super) fn prepare(fields: &Fields, model: &Arc<ServedModel>) -> ApiResult<Prepared> {
    let tokenizer = &model.pretrained.tokenizer;
    let mut options = Options::read(fields, &FIELDS, model)?;
    if fields.flag("logprobs")? == Some(true) {
        options.ask_logprobs(fields, "top_logprobs")?;
    } else if fields.is_on("top_logprobs") {
        let reason = "it needs \"logprobs\": true";
        return Err(fields.refuse("top_logprobs", reason).into());
    }

    let tools = Tools::read(fields)?;
    let prompt = prompt(fields, &tools, model)?;
    let asked = max_tokens(fields)?;
    let usual = model.pretrained.generation.max_tokens.unwrap_or(usize::MAX);
    let max_tokens = model.answer_length(prompt.len(), asked, usual)?;
    options.check_logprobs(max_tokens)?;
    // Compiling the tools' schemas is the slowest step, so it waits until the prompt is known to fit.
    let response_format = options.schema.take();
    options.constrain(tools.constraint(response_format, model)?)?;

    let format = CallFormat::of(tokenizer.template_for(true));
    let is_plain = options.schema.is_none() && tools.offered.is_empty();
    let labels = model.labels()?.filter(|_| is_plain);
    let choice = match labels {
        Some(_) => Choice::default(),
        None => Choice::in_chat(
            ReasoningParser::new(tokenizer, &prompt)?,
            tools.reader(format),
        ),
    };
    let mut requests = Vec::new();
    for mut request in options.requests(model, &prompt, max_tokens, 0) {
        if tools.allows_one_call() && !options.sampling.ignore_eos {
            request = request.with_hook(end_after_a_call(model.clone(), format, choice.clone()));
        }
        request = request.with_choices(&labels);
        requests.push(request.with_spelled_tokens(tools.special_tags(tokenizer, format)));
    }
    let choices = vec![choice; options.n];
    let reply = Reply::new(Endpoint::Chat, model, options, choices)?;
    Ok(Prepared { requests, reply })
}

fn prompt(fields: &Fields, tools: &Tools, model: &ServedModel) -> ApiResult<Vec<u32>> {
    let tokenizer = &model.pretrained.tokenizer;
    let mut conversation = Conversation::new(messages(fields)?);
    let turns = serde_json::to_string(&(&conversation.messages, &tools.offered));
    model.check_bytes(turns.map_or(0, |text| text.len()))?;

    conversation.tools.clone_from(&tools.offered);
    if let Some(template) = tokenizer.template_for(!tools.offered.is_empty()) {
        conversation.variables = variables(fields, template)?;
    }
    let format = model.pretrained.record_format();
    format.check_first_question(&conversation.messages)?;
    format.apply(&mut conversation.messages);
    tokenizer.check_nothing_is_omitted(&conversation)?;
    Ok(tokenizer.encode_untrusted(&conversation)?)
}

/// The request's `messages`. Clients send an answer in which the model said nothing back with null
/// as its content, which in training data would be a fault.
fn messages(fields: &Fields) -> Result<Vec<Message>> {
    let mut turns = fields.get("messages").cloned().unwrap_or_default();
    for turn in turns.as_array_mut().into_iter().flatten() {
        if turn["role"] == "assistant" && turn["content"].is_null() {
            turn["content"] = "".into();
        }
    }
    let mut mended = Fields::default();
    mended.set("messages", turns);
    let messages = read_turns(&mended, "messages")?;
    ensure!(!messages.is_empty(), "\"messages\" is empty");
    Ok(messages)
}

/// It has an old name and a new one.
fn max_tokens(fields: &Fields) -> Result<Option<usize>> {
    let old = fields.count("max_tokens")?;
    let new = fields.count("max_completion_tokens")?;
    ensure!(
        old.is_none() || new.is_none() || old == new,
        "\"max_tokens\" and \"max_completion_tokens\" differ; give one"
    );
    Ok(old.or(new))
}

/// The template's variables. One that it does not have changes nothing, and is refused only if it
/// looks like a misspelling.
fn variables(fields: &Fields, template: &ChatTemplate) -> Result<Map<String, Value>> {
    let mut variables = Map::new();
    if let Some(effort) = fields.text("reasoning_effort")? {
        variables.insert("reasoning_effort".to_owned(), effort.into());
        variables.insert("enable_thinking".to_owned(), (effort != "none").into());
    }
    if let Some(switch) = fields.flag("enable_thinking")? {
        variables.insert("enable_thinking".to_owned(), switch.into());
    }
    if let Some(given) = fields.get("chat_template_kwargs") {
        let given = given.as_object();
        let given =
            given.ok_or_else(|| fields.refuse("chat_template_kwargs", "expected an object"))?;
        let known = template.variables()?;
        for name in given.keys().filter(|name| name.len() < 100) {
            ensure!(
                !OUR_VARIABLES.contains(&name.as_str()),
                "the chat template has no variable {name:?} that a request can set"
            );
            let is_near = |own: &&String| own.len() > 5 && strsim::osa_distance(own, name) == 1;
            if let Some(own) = known.iter().find(is_near).filter(|_| !known.contains(name)) {
                let name = excerpt(name);
                return Err(invalid!(
                    "the chat template has no variable {name:?}; did you mean {own:?}?"
                ));
            }
        }
        variables.extend(given.clone());
    }
    Ok(variables)
}

/// Allows only an end token once the tag of a call has closed. A stop text would also end the
/// answer at a call that is only considered in the reasoning. `empty` is a choice with no text yet.
fn end_after_a_call(model: Arc<ServedModel>, format: CallFormat, empty: Choice) -> impl LogitsHook {
    let [_, close] = format.tags();
    move |answer: &[u32], logits: &mut [f32]| -> Result<()> {
        let tokenizer = &model.pretrained.tokenizer;
        let last_tokens = &answer[answer.len().saturating_sub(close.len())..];
        let ending = tokenizer.decode_all(last_tokens)?;
        if close.is_empty() || !ending.trim_end().ends_with(close) {
            return Ok(());
        }
        let mut choice = empty.clone();
        choice.add_text(&tokenizer.decode_all(answer)?);
        choice.finish(FinishReason::Stop);
        let end_tokens = &model.pretrained.generation.end_tokens;
        if !choice.calls.is_empty() && !end_tokens.is_empty() {
            logits.fill(f32::NEG_INFINITY);
            for &id in end_tokens {
                if let Some(logit) = logits.get_mut(id as usize) {
                    *logit = 0.0;
                }
            }
        }
        Ok(())
    }
}
