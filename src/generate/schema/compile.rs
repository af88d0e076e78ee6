//! From a schema to the grammar that enforces it.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use itertools::Itertools;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::reasoning::Reasoning;
use super::sets::SchemaWithSets;
use super::tighten::tightened;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result, diagnostic, ensure, invalid};
use crate::files;
use crate::pretrained::Pretrained;
use crate::text::ReasoningTags;

/// llguidance follows references by recursion, so its stack grows with the objects of a schema. The
/// largest holds the longest chain that a schema may have.
const LEAST_STACK: usize = 8 << 20;
const STACK_PER_OBJECT: usize = 26 << 10;
const MOST_STACK: usize = 128 << 20;

/// Compiles JSON schemas for one model's vocabulary. Making it takes a moment, so keep it.
#[derive(derive_more::Debug)]
#[debug("SchemaCompiler")]
pub struct SchemaCompiler {
    /// Schemas are compiled one at a time, since a large one takes much memory.
    factory: Mutex<ParserFactory>,
    vocab_size: usize,
    reasoning: Option<Arc<Reasoning>>,
}

/// A compiled schema, for [`Request::with_schema`](crate::Request::with_schema). It serves any
/// number of requests.
#[derive(Clone, derive_more::Debug)]
#[debug("JsonSchema")]
pub struct JsonSchema {
    /// An answer must fit one of these.
    grammars: Vec<Arc<Mutex<Matcher>>>,
    /// Their schemas that have `uniqueItems`, which the grammars leave out.
    pub(super) sets: Vec<Arc<SchemaWithSets>>,
    pub(super) vocab_size: usize,
    /// The rules for reasoning before the answer, if the model knows how to reason.
    pub(super) reasoning: Option<Arc<Reasoning>>,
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
        let knows_reasoning = model.tokenizer.knows_reasoning();
        let tags = ReasoningTags::of(model.tokenizer.template());
        Ok(Self {
            factory: Mutex::new(factory),
            vocab_size: size,
            reasoning: knows_reasoning.then(|| Arc::new(Reasoning::new(tokens, end_tokens, tags))),
        })
    }

    /// Refuses a schema that cannot be enforced in full, such as one with `contains`, `not` or a
    /// `$ref` to another document.
    pub fn compile(&self, schema: &Value) -> Result<JsonSchema> {
        let grammar = TopLevelGrammar::from_json_schema(tightened(schema)?);
        let compiled = self.compile_grammar(grammar)?;
        Ok(compiled.with_sets_of("", schema))
    }

    /// [`SchemaCompiler::compile`] for the schema in a file.
    pub fn compile_file(&self, path: impl AsRef<Path>) -> Result<JsonSchema> {
        let path = path.as_ref();
        let schema = files::read_json(path)?;
        self.compile(&schema).map_err(|error| error.in_file(path))
    }

    /// A grammar in llguidance's dialect of Lark, in which [`SchemaCompiler::rule`] stands for JSON.
    #[cfg(feature = "serve")]
    pub(crate) fn compile_lark(&self, grammar: String) -> Result<JsonSchema> {
        self.compile_grammar(TopLevelGrammar::from_lark(grammar))
    }

    /// The right side of a Lark rule for the values that fit `schema`, but for its `uniqueItems`:
    /// see [`JsonSchema::with_sets_of`].
    #[cfg(feature = "serve")]
    pub(crate) fn rule(schema: &Value) -> Result<String> {
        Ok(format!("%json {}", tightened(schema)?))
    }

    fn compile_grammar(&self, grammar: TopLevelGrammar) -> Result<JsonSchema> {
        let objects = serde_json::to_string(&grammar).map_or(0, |text| text.matches('{').count());
        let stack = MOST_STACK.min(LEAST_STACK + objects * STACK_PER_OBJECT);
        let locked = self.factory.lock().unwrap_or_else(PoisonError::into_inner);
        let factory = &*locked;
        let compile = || Matcher::new(factory.create_parser(grammar));
        let mut start = std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(stack);
            let thread = builder.spawn_scoped(scope, compile).map_err(|error| {
                Error::Device(diagnostic!(
                    "no thread can start to compile the schema: {error}"
                ))
            })?;
            thread.join().map_err(|_| refusal("its compiler failed"))
        })?;
        // A warning means that a part of the schema was left out.
        if let Some(warning) = start.grammar_warnings().first() {
            return Err(refusal(warning));
        }
        start.compute_mask_or_eos().map_err(refusal)?;
        Ok(JsonSchema {
            grammars: vec![Arc::new(Mutex::new(start))],
            sets: Vec::new(),
            vocab_size: self.vocab_size,
            reasoning: self.reasoning.clone(),
        })
    }
}

impl JsonSchema {
    /// The same schema, held from the answer's first token, so that a reasoning model cannot reason
    /// first.
    pub fn without_reasoning(mut self) -> Self {
        self.reasoning = None;
        self
    }

    /// Allows the answers that fit either schema.
    #[cfg(feature = "serve")]
    pub(crate) fn or(mut self, other: Self) -> Self {
        self.grammars.extend(other.grammars);
        self.sets.extend(other.sets);
        self
    }

    /// Enforces the `uniqueItems` of `schema` on each value that follows the text `opening`.
    pub(crate) fn with_sets_of(mut self, opening: &str, schema: &Value) -> Self {
        self.sets.extend(SchemaWithSets::new(opening, schema));
        self
    }

    /// A matcher at the start of each grammar.
    pub(super) fn matchers(&self) -> Vec<Matcher> {
        let mut matchers = Vec::new();
        for grammar in &self.grammars {
            let start = grammar.lock().unwrap_or_else(PoisonError::into_inner);
            matchers.push(start.deep_clone());
        }
        matchers
    }
}

/// llguidance's reason on one line, without its advice on options that only it has.
pub(super) fn refusal(cause: impl ToString) -> Error {
    let cause = cause.to_string().replace("<non-verbose/>", "");
    let dead_end = "it leads to a place where no token can follow";
    let cause = cause.replace("NoExtensionBias", dead_end);
    let cause = if cause.contains("coerce_one_of") {
        "the cases of a \"oneOf\" may overlap; use \"anyOf\""
    } else {
        &cause
    };
    let words = cause.split_whitespace().take(60).join(" ");
    invalid!("the schema cannot be enforced: {words}")
}
