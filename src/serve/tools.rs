//! The tools that a request offers, and the grammar that holds a model's calls to them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::calls::CallReader;
use super::config::MOST_TOOLS;
use super::error::ApiResult;
use super::model::ServedModel;
use crate::data::read_tools;
use crate::error::{Result, ensure, excerpt};
use crate::generate::{JsonSchema, SchemaCompiler};
use crate::json::Fields;
use crate::text::{CALL_TAGS, CallFormat, LIST_TAGS, Tokenizer};

/// Lark's terminals for any text, and for one that does not start as a bare call does.
const TEXTS: &str = r"
TEXT: /(.|\n)*/
PROSE: /\s*[^\s{\[](.|\n)*/
";

#[derive(Default)]
pub(super) struct Tools {
    /// What the model is shown.
    pub(super) offered: Vec<Value>,
    /// Those that it may call.
    callable: Vec<Value>,
    must_call: bool,
    may_call_several: bool,
}

impl Tools {
    pub(super) fn read(fields: &Fields) -> Result<Self> {
        let mut offered = Vec::new();
        if fields.get("tools").is_some() {
            offered = read_tools(fields, "tools")?;
        }
        ensure!(
            offered.len() <= MOST_TOOLS,
            "there are {} tools, and the limit is {MOST_TOOLS}",
            offered.len()
        );
        let mut names = HashSet::new();
        for function in offered.iter().map(|tool| &tool["function"]) {
            let name = excerpt(&function["name"]);
            ensure!(
                names.insert(&function["name"]),
                "two tools are named {name}"
            );
            let is_clear = function["strict"].is_null() || function["strict"].is_boolean();
            ensure!(
                is_clear,
                "\"strict\" of the tool {name} must be true or false"
            );
        }
        let choice = fields.get("tool_choice").cloned().unwrap_or("auto".into());
        let mut callable = offered.clone();
        match choice.as_str() {
            Some("none") => return Ok(Self::default()),
            Some("auto" | "required") => {}
            _ => callable.retain(|tool| tool["function"]["name"] == choice["function"]["name"]),
        }
        let must_call = choice != "auto";
        if must_call && callable.is_empty() {
            let expected =
                r#"expected "auto" or "none", or with "tools", "required" or one of them"#;
            return Err(fields.refuse("tool_choice", expected));
        }
        Ok(Self {
            offered,
            callable,
            must_call,
            may_call_several: fields.flag("parallel_tool_calls")?.unwrap_or(true),
        })
    }

    /// What finds the calls in an answer, if there are tools to call.
    pub(super) fn reader(&self) -> Option<CallReader> {
        let most_calls = if self.may_call_several { usize::MAX } else { 1 };
        (!self.offered.is_empty()).then(|| CallReader::new(&self.offered, most_calls))
    }

    pub(super) fn allows_one_call(&self) -> bool {
        !self.offered.is_empty() && !self.may_call_several
    }

    /// The tags of calls that are special tokens, which an answer's text would otherwise leave out.
    pub(super) fn special_tags(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let tags = CALL_TAGS.into_iter().chain(LIST_TAGS);
        let tags = tags.filter(|_| !self.offered.is_empty());
        tags.filter_map(|tag| tokenizer.special_token_id(tag))
            .collect()
    }

    /// What the answer is held to, if anything. Calls fit their tools' parameters if one is
    /// required or a tool is strict, and any other answer fits `response_format`.
    pub(super) fn constraint(
        &self,
        response_format: Option<JsonSchema>,
        model: &ServedModel,
    ) -> ApiResult<Option<JsonSchema>> {
        let is_enforced = self.callable.iter().any(|tool| self.enforces(tool));
        if self.callable.is_empty() || (!is_enforced && response_format.is_none()) {
            return Ok(response_format);
        }
        let allows_text = !self.must_call && response_format.is_none();
        let tokenizer = &model.pretrained.tokenizer;
        let call_format = CallFormat::of(tokenizer.template_for(true));
        let mut grammar = self.start_rules(tokenizer, call_format, allows_text);
        grammar += &self.call_rules(call_format)?;
        grammar += TEXTS;
        let mut calls = model.compiler()?.compile_lark(grammar)?;
        for tool in self.callable.iter().filter(|tool| self.enforces(tool)) {
            let function = &tool["function"];
            calls = calls.with_sets_of(&call_start(function, call_format), &function["parameters"]);
        }
        Ok(Some(match response_format {
            Some(format) if !self.must_call => calls.or(format),
            _ => calls,
        }))
    }

    fn enforces(&self, tool: &Value) -> bool {
        self.must_call || tool["function"]["strict"] == true
    }

    /// The Lark rules for what stands around each `call`, as the model's template writes it. With
    /// `allows_text`, the answer may also have words, or no call at all.
    fn start_rules(&self, tokenizer: &Tokenizer, format: CallFormat, allows_text: bool) -> String {
        let terminal = |tag: &str| match tokenizer.special_token_id(tag) {
            Some(id) => format!("<[{id}]>"),
            None => json!(tag).to_string(),
        };
        let several = self.may_call_several && !self.must_call;
        let (tag, inside) = match format {
            CallFormat::Bare { .. } if allows_text => return "start: call | PROSE\n".to_owned(),
            CallFormat::Bare { .. } => return "start: call\n".to_owned(),
            CallFormat::Tagged => {
                let [open, close] = CALL_TAGS;
                (open, format!(r#""\n" call "\n" {}"#, terminal(close)))
            }
            CallFormat::List if several => (LIST_TAGS[0], r#""[" call (", " call)* "]""#.into()),
            CallFormat::List => (LIST_TAGS[0], r#""[" call "]""#.into()),
        };
        let open = terminal(tag);
        let start = match (allows_text, several) {
            (true, true) => "(opening inside)* TEXT".to_owned(),
            (true, false) => "opening inside | TEXT".to_owned(),
            (false, true) => format!(r#"{open} inside ("\n" {open} inside)*"#),
            (false, false) => format!("{open} inside"),
        };
        // Even where the tag is a token, a model can spell it out.
        let mut opening = "spelled".to_owned();
        if tokenizer.special_token_id(tag).is_some() {
            opening += &format!(" | TEXT {open}");
        }
        let tag = json!(tag);
        format!("start: {start}\nopening: {opening}\nspelled[lazy]: TEXT {tag}\ninside: {inside}\n")
    }

    /// The rule `call` and those that it uses.
    fn call_rules(&self, format: CallFormat) -> Result<String> {
        let mut calls = Vec::new();
        let mut rules = String::new();
        for (index, tool) in self.callable.iter().enumerate() {
            let function = &tool["function"];
            let start = call_start(function, format);
            calls.push(format!(r#"{} arguments_{index} "}}""#, json!(start)));
            let schema = if self.enforces(tool) {
                arguments_schema(function)?
            } else {
                json!({"type": "object"})
            };
            rules += &format!("arguments_{index}: {}\n", SchemaCompiler::rule(&schema)?);
        }
        Ok(format!("call: {}\n{rules}", calls.join(" | ")))
    }
}

/// A call's text as far as its arguments.
fn call_start(function: &Value, format: CallFormat) -> String {
    let key = format.arguments_key();
    format!(r#"{{"name": {}, "{key}": "#, function["name"])
}

fn arguments_schema(function: &Value) -> Result<Value> {
    let mut schema = match &function["parameters"] {
        Value::Null => json!({}),
        given => given.clone(),
    };
    if let Some(root) = schema.as_object_mut() {
        root.entry("type").or_insert("object".into());
        // A tool that declares no arguments takes none.
        let parts = ["$ref", "allOf", "anyOf", "oneOf"];
        if !parts.iter().any(|&key| root.contains_key(key)) {
            root.entry("properties").or_insert(json!({}));
        }
    }
    ensure!(
        schema["type"] == "object",
        "the \"parameters\" of the tool {} must be the schema of an object",
        function["name"]
    );
    Ok(schema)
}
