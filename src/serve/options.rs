//! The fields of a request that both endpoints share.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use super::config::{MOST_CHOICES, MOST_LOGPROBS, MOST_STOP_BYTES, MOST_STOPS, MOST_TOP_LOGPROBS};
use super::error::ApiResult;
use super::model::ServedModel;
use crate::error::{Result, ensure, excerpt};
use crate::generate::{GenerateConfig, JsonSchema, LogitsHook, Request};
use crate::json::Fields;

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
/// These are for a provider's records, and say nothing about the answer.
const LABELS: [&str; 6] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
];

pub(super) struct Options {
    pub(super) config: GenerateConfig,
    /// The answers to each prompt.
    pub(super) n: usize,
    pub(super) schema: Option<JsonSchema>,
    /// How many rivals of each token to list, if log-probabilities are asked for at all.
    pub(super) logprobs: Option<usize>,
    pub(super) stream: bool,
    pub(super) stream_usage: bool,
    biases: Biases,
}

impl Options {
    /// `own` are the endpoint's other fields. Any field beyond those is refused.
    pub(super) fn read(fields: &Fields, own: &[&str], model: &ServedModel) -> ApiResult<Self> {
        check_keys(fields, &[&SHARED[..], &LABELS, own].concat())?;
        let n = fields.count("n")?.unwrap_or(1);
        if !(1..=MOST_CHOICES).contains(&n) {
            return Err(fields
                .refuse("n", &format!("expected 1 to {MOST_CHOICES}"))
                .into());
        }
        let mut options = Self {
            config: sampling(fields, model.pretrained.generation_defaults())?,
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
            schema.is_none() || !self.config.ignore_eos,
            "\"ignore_eos\" cannot hold beside a schema or an enforced tool call, which end the answer"
        );
        self.schema = schema;
        Ok(())
    }

    /// Asks for log-probabilities, with as many rivals as `key` says.
    pub(super) fn ask_logprobs(&mut self, fields: &Fields, key: &str) -> Result<()> {
        let rivals = fields.count(key)?.unwrap_or(0);
        if rivals > MOST_TOP_LOGPROBS {
            return Err(fields.refuse(key, &format!("expected 0 to {MOST_TOP_LOGPROBS}")));
        }
        self.logprobs = Some(rivals);
        Ok(())
    }

    /// Refuses a reply that may list too much for `tokens` in each of a prompt's `n` answers.
    pub(super) fn check_logprobs(&self, tokens: usize) -> Result<()> {
        let each = self.logprobs.map_or(0, |rivals| (1 + rivals) * self.n);
        let count = tokens.saturating_mul(each);
        ensure!(
            count <= MOST_LOGPROBS,
            "the reply could hold {count} log-probabilities, and the limit is {MOST_LOGPROBS}; ask for fewer"
        );
        Ok(())
    }

    /// The `n` requests for one prompt. Each takes the seed after the one before.
    pub(super) fn requests(
        &self,
        model: &ServedModel,
        prompt: &[u32],
        max_tokens: usize,
    ) -> Vec<Request> {
        let mut config = self.config.clone().with_max_tokens(max_tokens);
        // The model's own stop texts would cut JSON short, and a client cannot turn them off.
        if self.schema.is_none() {
            config
                .stop
                .extend_from_slice(&model.pretrained.generation.stop);
        }
        let mut requests = Vec::new();
        for index in 0..self.n {
            let seed = self.config.seed.wrapping_add(index as u64);
            let mut request = Request::new(prompt.to_vec(), config.clone().with_seed(seed))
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
            known.contains(&key.as_str()) || value.is_null(),
            "the field {:?} is not supported",
            excerpt(key)
        );
    }
    Ok(())
}

fn stream_usage(fields: &Fields) -> Result<bool> {
    let Some(options) = fields.get("stream_options") else {
        return Ok(false);
    };
    let options = Fields::from_json(options.clone());
    let options = options.map_err(|_| fields.refuse("stream_options", "expected an object"))?;
    check_keys(&options, &["include_usage"])?;
    Ok(options.flag("include_usage")?.unwrap_or(false))
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(0)
}

/// The request's settings, over the model's `own`.
fn sampling(fields: &Fields, own: GenerateConfig) -> Result<GenerateConfig> {
    // vLLM's way to keep every token is -1.
    let top_k = match fields.number("top_k")? {
        Some(-1.0) => Some(0),
        _ => fields.count("top_k")?,
    };
    let top_p = fields.number("top_p")?;
    let min_p = fields.number("min_p")?;
    // Many clients always send these, with the values that do nothing.
    let wants_sampling = top_k.is_some_and(|k| k > 0)
        || top_p.is_some_and(|p| p < 1.0)
        || min_p.is_some_and(|p| p > 0.0);
    let usual_temperature = if wants_sampling && own.temperature == 0.0 {
        1.0
    } else {
        own.temperature
    };
    let seed = match fields.get("seed") {
        None => random(),
        Some(seed) => (seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))
            .ok_or_else(|| fields.refuse("seed", "expected a whole number"))?,
    };
    let config = GenerateConfig::new()
        .with_repeat_penalty(
            fields
                .number("repetition_penalty")?
                .unwrap_or(own.repeat_penalty),
        )
        .with_temperature(fields.number("temperature")?.unwrap_or(usual_temperature))
        .with_top_k(top_k.unwrap_or(own.top_k))
        .with_top_p(top_p.unwrap_or(own.top_p))
        .with_min_p(min_p.unwrap_or(own.min_p))
        .with_seed(seed)
        .with_stop(stops(fields)?)
        .with_ignore_eos(fields.flag("ignore_eos")?.unwrap_or(false));
    config.check()?;
    Ok(config)
}

fn stops(fields: &Fields) -> Result<Vec<String>> {
    let stops = fields.one_or_more_texts("stop")?;
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > MOST_STOP_BYTES) {
        let limit = format!("expected at most {MOST_STOPS} texts of {MOST_STOP_BYTES} bytes");
        return Err(fields.refuse("stop", &limit));
    }
    Ok(stops.into_iter().map(str::to_owned).collect())
}

fn response_format(fields: &Fields, model: &ServedModel) -> ApiResult<Option<JsonSchema>> {
    let Some(format) = fields.get("response_format") else {
        return Ok(None);
    };
    let nested = format.pointer("/json_schema/schema");
    let any_object = serde_json::json!({"type": "object"});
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
    by_token: Vec<(u32, f32)>,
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
                let id = id
                    .parse()
                    .ok()
                    .filter(|&id: &u32| (id as usize) < vocab_size);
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
            logits[id as usize] += bias;
        }
        Ok(())
    }
}
