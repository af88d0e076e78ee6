//! From a schema to the hook that enforces it.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::tighten::tightened;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result, ensure, invalid};
use crate::files;
use crate::generate::request::{LogitsHook, Request};
use crate::pretrained::Pretrained;

/// llguidance follows references by recursion. This holds the longest chain that a schema may have.
const STACK_BYTES: usize = 128 << 20;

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
        let Vocabulary(mut spellings) = Vocabulary::new(model)?;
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
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        factory.quiet();
        factory.limits_mut().verbose_errors = false;
        Ok(Self { factory })
    }

    /// Refuses a schema that cannot be enforced in full, such as one with `uniqueItems`, `not` or a
    /// `$ref` to another document.
    pub fn compile(&self, schema: &Value) -> Result<JsonSchema> {
        self.compile_grammar(TopLevelGrammar::from_json_schema(tightened(schema)?))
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
        Ok(format!("%json {}", tightened(schema)?))
    }

    fn compile_grammar(&self, grammar: TopLevelGrammar) -> Result<JsonSchema> {
        let compile = || Matcher::new(self.factory.create_parser(grammar));
        let mut start = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
            let thread = builder.spawn_scoped(scope, compile).map_err(refusal)?;
            thread.join().map_err(|_| refusal("its compiler failed"))
        })?;
        // A warning means that a part of the schema was left out.
        if let Some(warning) = start.grammar_warnings().first() {
            return Err(refusal(warning));
        }
        start.compute_mask_or_eos().map_err(refusal)?;
        Ok(JsonSchema {
            start: Arc::new(Mutex::new(start)),
        })
    }
}

/// llguidance's reason on one line, without its advice on options that only it has.
fn refusal(cause: impl ToString) -> Error {
    let cause = cause.to_string().replace("<non-verbose/>", "");
    let cause = cause.replace(
        "NoExtensionBias",
        "it leads to a place where no token can follow",
    );
    let cause = if cause.contains("coerce_one_of") {
        "the cases of a \"oneOf\" may overlap; use \"anyOf\""
    } else {
        &cause
    };
    let words = Vec::from_iter(cause.split_whitespace().take(60));
    invalid!("the schema cannot be enforced: {}", words.join(" "))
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
        let matcher = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(&last) = answer.last() {
            matcher.consume_token(last).map_err(refusal)?;
        }
        let allowed = matcher.compute_mask_or_eos().map_err(refusal)?;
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
