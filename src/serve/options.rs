//! The fields of a request that both endpoints share.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};

use super::config::{MOST_CHOICES, MOST_LOGPROBS, MOST_STOP_BYTES, MOST_STOPS, MOST_TOP_LOGPROBS};
use super::error::ApiResult;
use super::model::ServedModel;
use crate::error::{Result, ensure, excerpt};
use crate::generate::{JsonSchema, LogitsHook, Request, SamplingOptions};
use crate::json::Fields;
use crate::pretrained::Pretrained;

const SHARED: [&str; 18] = [
    "model",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "seed",
    "stop",
    "ignore_eos",
    "n",
    "logprobs",
    "response_format",
    "stream",
    "stream_options",
];
/// These are for a provider's records or its speed, and say nothing about the answer.
const LABELS: [&str; 10] = [
    "user",
    "keep_alive",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "cache_prompt",
    "prediction",
];

pub(super) struct Options {
    pub(super) sampling: SamplingOptions,
    /// The answers to each prompt.
    pub(super) n: usize,
    pub(super) schema: Option<JsonSchema>,
    /// How many of the likeliest tokens to list at each position, if log-probabilities are asked for at all.
    pub(super) logprobs: Option<usize>,
    pub(super) stream: bool,
    pub(super) stream_usage: bool,
    biases: Biases,
}

impl Options {
    /// `own` are the endpoint's other fields. Any field beyond those is refused, unless its value
    /// asks for nothing.
    pub(super) fn read(fields: &Fields, own: &[&str], model: &ServedModel) -> ApiResult<Self> {
        check_keys(fields, &[&SHARED[..], &LABELS, own].concat())?;
        let n = fields.count("n")?.unwrap_or(1);
        if !(1..=MOST_CHOICES).contains(&n) {
            let expected = format!("expected 1 to {MOST_CHOICES}");
            return Err(fields.refuse("n", expected).into());
        }
        let mut options = Self {
            sampling: sampling(fields, &model.pretrained)?,
            n,
            schema: None,
            logprobs: None,
            stream: fields.flag("stream")?.unwrap_or(false),
            stream_usage: stream_usage(fields)?,
            biases: Biases::read(fields, model.pretrained.decoder.config().vocab_size)?,
        };
        options.constrain(response_format(fields, model)?)?;
        Ok(options)
    }

    pub(super) fn constrain(&mut self, schema: Option<JsonSchema>) -> Result<()> {
        ensure!(
            schema.is_none() || !self.sampling.ignore_eos,
            "\"ignore_eos\" cannot hold beside a schema or an enforced tool call, which end the answer"
        );
        self.schema = schema;
        Ok(())
    }

    /// Asks for log-probabilities, with as many of the likeliest tokens as `key` says.
    pub(super) fn ask_logprobs(&mut self, fields: &Fields, key: &str) -> Result<()> {
        let top = fields.count(key)?.unwrap_or(0);
        if top > MOST_TOP_LOGPROBS {
            return Err(fields.refuse(key, format!("expected 0 to {MOST_TOP_LOGPROBS}")));
        }
        self.logprobs = Some(top);
        Ok(())
    }

    /// Refuses a reply that may list too much for `tokens` in each of a prompt's `n` answers.
    pub(super) fn check_logprobs(&self, tokens: usize) -> Result<()> {
        let each = self.logprobs.map_or(0, |top| (1 + top) * self.n);
        let count = tokens.saturating_mul(each);
        ensure!(
            count <= MOST_LOGPROBS,
            "the reply could hold {count} log-probabilities, and the limit is {MOST_LOGPROBS}; ask for fewer"
        );
        Ok(())
    }

    /// The `n` requests for one prompt. They follow `earlier` ones of the same reply, and each takes
    /// the seed after the one before.
    pub(super) fn requests(
        &self,
        model: &ServedModel,
        prompt: &[u32],
        max_tokens: usize,
        earlier: usize,
    ) -> Vec<Request> {
        let has_schema = self.schema.is_some();
        let mut config = model.pretrained.generate_config(&self.sampling, has_schema);
        config.max_tokens = max_tokens;
        let mut requests = Vec::new();
        for index in 0..self.n {
            let mut request = Request::new(prompt.to_vec(), config.for_prompt(earlier + index))
                .with_model(model.id)
                .with_likeliest(self.logprobs.unwrap_or(0));
            if self.biases != Biases::default() {
                request = request.with_hook(self.biases.clone());
            }
            if let Some(schema) = &self.schema {
                request = request.with_schema(schema);
            }
            requests.push(request);
        }
        requests
    }
}

fn check_keys(fields: &Fields, known: &[&str]) -> Result<()> {
    for (key, value) in &fields.0 {
        ensure!(
            known.contains(&key.as_str()) || asks_for_nothing(key, value),
            "the field {:?} is not supported",
            excerpt(key)
        );
    }
    Ok(())
}

/// Whether a field that we do not have is empty, or is set to what happens anyway.
fn asks_for_nothing(key: &str, value: &Value) -> bool {
    let is_usual = match key {
        "modalities" => *value == json!(["text"]),
        "verbosity" => *value == "medium",
        "function_call" => *value == "none",
        "best_of" | "length_penalty" | "repeat_penalty" | "typical_p" => *value == 1.0,
        "min_tokens" | "mirostat" => *value == 0.0,
        "continuous_usage_stats" | "echo" | "use_beam_search" => *value == false,
        "skip_special_tokens" => *value == true,
        _ => false,
    };
    is_usual || [Value::Null, json!(""), json!([]), json!({})].contains(value)
}

fn stream_usage(fields: &Fields) -> Result<bool> {
    let Some(options) = fields.get("stream_options") else {
        return Ok(false);
    };
    let options = Fields::from_json(options.clone());
    let options = options.map_err(|_| fields.refuse("stream_options", "expected an object"))?;
    check_keys(&options, &["include_usage", "include_obfuscation"])?;
    Ok(options.flag("include_usage")?.unwrap_or(false))
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(0)
}

fn sampling(fields: &Fields, model: &Pretrained) -> Result<SamplingOptions> {
    // vLLM's way to keep every token is -1.
    let top_k = match fields.number("top_k")? {
        Some(-1.0) => Some(0),
        _ => fields.count("top_k")?,
    };
    // The likeliest token is always kept, so 0 means that one alone.
    let top_p = match fields.number("top_p")? {
        Some(0.0) => Some(f64::MIN_POSITIVE),
        given => given,
    };
    let min_p = fields.number("min_p")?;
    let mut temperature = fields.number("temperature")?;
    // Many clients always send these with the values that do nothing, which is no wish to sample.
    if top_k.unwrap_or(0) == 0 && top_p.unwrap_or(1.0) == 1.0 && min_p.unwrap_or(0.0) == 0.0 {
        temperature.get_or_insert(model.generation_defaults().temperature);
    }
    let seed = fields.get("seed").map(|seed| {
        let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        bits.ok_or_else(|| fields.refuse("seed", "expected a whole number"))
    });
    let options = SamplingOptions {
        max_tokens: None,
        temperature,
        top_k,
        top_p,
        min_p,
        repeat_penalty: fields.number("repetition_penalty")?,
        seed: seed.transpose()?,
        stop: stops(fields)?,
        ignore_eos: fields.flag("ignore_eos")?.unwrap_or(false),
    };
    model.generate_config(&options, false).check()?;
    Ok(options)
}

fn stops(fields: &Fields) -> Result<Vec<String>> {
    let stops = fields.one_or_more_texts("stop")?;
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
        let limit = format!("expected at most {MOST_STOPS} texts of {MOST_STOP_BYTES} bytes");
        return Err(fields.refuse("stop", &limit));
    }
    let stops = stops.into_iter().filter(|stop| !stop.is_empty());
    Ok(stops.map(str::to_owned).collect())
}

fn response_format(fields: &Fields, model: &ServedModel) -> ApiResult<Option<JsonSchema>> {
    let Some(format) = fields.get("response_format") else {
        return Ok(None);
    };
    let nested = format.pointer("/json_schema/schema");
    let any_object = json!({"type": "object"});
    let schema = match format["type"].as_str() {
        Some("text") => return Ok(None),
        // llama.cpp's clients put a schema here.
        Some("json_object") => nested.or(format.get("schema")).or(Some(&any_object)),
        Some("json_schema") => nested,
        _ => None,
    };
    let expected = r#"expected the type "text" or "json_object", or {"type": "json_schema", "json_schema": {"schema": ...}}"#;
    let schema = schema.ok_or_else(|| fields.refuse("response_format", expected))?;
    Ok(Some(model.compiler()?.compile(schema)?))
}

/// What OpenAI's penalties and `logit_bias` add to the logits.
#[derive(Clone, Default, PartialEq)]
struct Biases {
    presence: f32,
    frequency: f32,
    by_token: Vec<(usize, f32)>,
    /// How often each token is in the answer so far.
    counts: BTreeMap<u32, f32>,
}

impl Biases {
    fn read(fields: &Fields, vocab_size: usize) -> Result<Self> {
        let penalty = |key: &str| match fields.number(key)?.unwrap_or(0.0) {
            value if value.abs() <= 2.0 => Ok(value as f32),
            _ => Err(fields.refuse(key, "expected -2 to 2")),
        };
        let mut by_token = Vec::new();
        if let Some(biases) = fields.get("logit_bias") {
            let refuse = || {
                let expected = format!(
                    "expected token ids below {vocab_size}, each with a number from -100 to 100"
                );
                fields.refuse("logit_bias", &expected)
            };
            for (id, bias) in biases.as_object().ok_or_else(refuse)? {
                let id = id.parse().ok().filter(|&id| id < vocab_size);
                let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0);
                by_token.push((id.ok_or_else(refuse)?, bias.ok_or_else(refuse)? as f32));
            }
        }
        Ok(Self {
            presence: penalty("presence_penalty")?,
            frequency: penalty("frequency_penalty")?,
            by_token,
            counts: BTreeMap::new(),
        })
    }
}

impl LogitsHook for Biases {
    fn apply(&mut self, answer: &[u32], logits: &mut [f32]) -> Result<()> {
        if let Some(&last) = answer.last() {
            *self.counts.entry(last).or_default() += 1.0;
        }
        for (&id, count) in &self.counts {
            logits[id as usize] -= self.presence + self.frequency * count;
        }
        for &(id, bias) in &self.by_token {
            logits[id] += bias;
        }
        Ok(())
    }
}
