//! Answers that fit a JSON schema. llguidance says which tokens may come next, and a hook rules out
//! the rest.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::request::{LogitsHook, Request};
use crate::error::{Result, ensure, excerpt, invalid};
use crate::files;
use crate::pretrained::Pretrained;

/// Between two parts of the JSON: a space, or a new line and its indent. With no limit, a small
/// model may write white space until it runs out of tokens.
const WHITESPACE: &str = r" |\n[ \t]{0,24}";
/// A schema that says anything about its value has one of these.
const KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "items",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
];

/// Compiles JSON schemas for one model's vocabulary. Making it takes a moment, so keep it.
pub struct SchemaCompiler {
    factory: ParserFactory,
}

/// A compiled schema, for [`Request::with_schema`]. It serves any number of requests.
#[derive(Clone)]
pub struct JsonSchema {
    start: Arc<Mutex<Matcher>>,
}

impl SchemaCompiler {
    /// Fails if the model has no end token, or its tokenizer cannot spell every byte.
    pub fn new(model: &Pretrained) -> Result<Self> {
        let size = model.decoder.config().vocab_size;
        let mut end_tokens = model.generation.end_tokens.clone();
        end_tokens.retain(|&id| (id as usize) < size);
        ensure!(
            !end_tokens.is_empty(),
            "a schema cannot be enforced, since this model has no end token"
        );
        let description = model.tokenizer.description()?;
        let mut spellings =
            llguidance::token_bytes_from_tokenizer_json(&description).map_err(|error| {
                invalid!("a schema cannot be enforced with this tokenizer: {error}")
            })?;
        spellings.resize(size, Vec::new());
        for &id in &end_tokens {
            // An end token must not pass for text, whatever the tokenizer calls it.
            let spelling = &mut spellings[id as usize];
            if spelling.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
                spelling.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, end_tokens[0]), &spellings);
        // This environment lets the model spell fixed text, such as a key, with any tokens.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| {
            invalid!("a schema cannot be enforced with this tokenizer: {error}")
        })?;
        factory.quiet();
        factory.limits_mut().verbose_errors = false;
        Ok(Self { factory })
    }

    /// Refuses a schema that cannot be enforced in full, such as one with `uniqueItems`, `not` or a
    /// `$ref` to another document.
    pub fn compile(&self, schema: &Value) -> Result<JsonSchema> {
        self.compile_grammar(TopLevelGrammar::from_json_schema(prepared(schema)?))
    }

    /// [`SchemaCompiler::compile`] for the schema in a file.
    pub fn compile_file(&self, path: impl AsRef<Path>) -> Result<JsonSchema> {
        let path = path.as_ref();
        let schema = files::read_json(path)?;
        self.compile(&schema).map_err(|error| error.in_file(path))
    }

    /// A grammar in llguidance's dialect of Lark, in which [`SchemaCompiler::rule`] stands for JSON.
    pub(crate) fn compile_lark(&self, grammar: String) -> Result<JsonSchema> {
        self.compile_grammar(TopLevelGrammar::from_lark(grammar))
    }

    /// The right side of a Lark rule for the values that fit `schema`.
    pub(crate) fn rule(schema: &Value) -> Result<String> {
        Ok(format!("%json {}", prepared(schema)?))
    }

    /// The bytes that a token stands for, which need not be whole characters.
    pub(crate) fn token_bytes(&self, id: u32) -> &[u8] {
        match self.factory.tok_env().tok_trie().token(id) {
            [TokTrie::SPECIAL_TOKEN_MARKER, spelling @ ..] if !spelling.is_empty() => spelling,
            bytes => bytes,
        }
    }

    fn compile_grammar(&self, grammar: TopLevelGrammar) -> Result<JsonSchema> {
        let refuse = |cause: &dyn ToString| {
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            invalid!("the schema cannot be enforced: {cause}")
        };
        let mut start = Matcher::new(self.factory.create_parser(grammar));
        // A warning means that a part of the schema was left out.
        if let Some(warning) = start.grammar_warnings().first() {
            return Err(refuse(warning));
        }
        start
            .compute_mask_or_eos()
            .map_err(|error| refuse(&error))?;
        Ok(JsonSchema {
            start: Arc::new(Mutex::new(start)),
        })
    }
}

/// `schema` with our options for llguidance, in place of any that would loosen it.
fn prepared(schema: &Value) -> Result<Value> {
    let mut object = match schema {
        Value::Bool(true) => Default::default(),
        Value::Object(object) => object.clone(),
        other => {
            return Err(invalid!(
                "a schema is a JSON object, not {}",
                excerpt(other)
            ));
        }
    };
    ensure!(
        object.is_empty() || KEYWORDS.iter().any(|key| object.contains_key(*key)),
        "this is not a JSON schema, such as {{\"type\": \"object\", \"properties\": ...}}: {}",
        excerpt(schema)
    );
    let options = json!({"whitespace_pattern": WHITESPACE});
    object.insert("x-guidance".to_owned(), options);
    Ok(Value::Object(object))
}

impl Request {
    /// Makes the answer JSON that fits `schema`, which must be compiled for the same model. It ends
    /// where the JSON does, whatever `ignore_eos` says. `max_tokens` and stop texts can still cut it
    /// short.
    pub fn with_schema(mut self, schema: &JsonSchema) -> Self {
        let start = schema.start.lock().unwrap_or_else(PoisonError::into_inner);
        self.config.ignore_eos = false;
        self.with_hook(Constraint(Mutex::new(start.deep_clone())))
    }
}

/// A matcher that has consumed the answer so far. The lock only makes it `Sync`.
struct Constraint(Mutex<Matcher>);

impl LogitsHook for Constraint {
    fn apply(&mut self, answer: &[u32], logits: &mut [f32]) -> Result<()> {
        let failed = |error| invalid!("the answer could not be held to the schema: {error}");
        let matcher = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(&last) = answer.last() {
            matcher.consume_token(last).map_err(failed)?;
        }
        let allowed = matcher.compute_mask_or_eos().map_err(failed)?;
        ensure!(
            allowed.len() == logits.len(),
            "the schema was compiled for another model"
        );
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

impl std::fmt::Debug for SchemaCompiler {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("SchemaCompiler").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for JsonSchema {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("JsonSchema").finish_non_exhaustive()
    }
}
