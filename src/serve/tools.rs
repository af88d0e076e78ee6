//! The tools that a request offers, and the grammar that holds a model's calls to them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::calls::{CLOSE, OPEN};
use super::config::MOST_TOOLS;
use super::error::ApiResult;
use super::model::ServedModel;
use crate::data::read_tools;
use crate::error::{Result, ensure, excerpt};
use crate::generate::{JsonSchema, SchemaCompiler};
use crate::json::Fields;
use crate::text::Tokenizer;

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
    pub(super) may_call_several: bool,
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

    /// What holds calls to their tools' parameters, if a call is required or a tool is strict.
    pub(super) fn constraint(&self, model: &ServedModel) -> ApiResult<Option<JsonSchema>> {
        if !self.callable.iter().any(|tool| self.enforces(tool)) {
            return Ok(None);
        }
        let grammar = self.grammar(&model.pretrained.tokenizer)?;
        Ok(Some(model.compiler()?.compile_lark(grammar)?))
    }

    fn enforces(&self, tool: &Value) -> bool {
        self.must_call || tool["function"]["strict"] == true
    }

    /// In Lark, with calls written as the model's template writes them.
    fn grammar(&self, tokenizer: &Tokenizer) -> Result<String> {
        let template = tokenizer.template_for(true);
        let source = template.map_or("", |template| template.source());
        if !source.contains(OPEN) {
            let is_llama = source.contains(r#""parameters": "#);
            let calls = self.call_rules(if is_llama { "parameters" } else { "arguments" })?;
            let start = if self.must_call {
                "call"
            } else {
                "call | PROSE"
            };
            return Ok(format!("start: {start}\n{calls}{TEXTS}"));
        }
        let [open, close] = [OPEN, CLOSE].map(|tag| match special_id(tokenizer, tag) {
            Some(id) => format!("<[{id}]>"),
            None => json!(tag).to_string(),
        });
        let start = if self.must_call {
            format!("{open} inside")
        } else if self.may_call_several {
            "(opening inside)* TEXT".to_owned()
        } else {
            "opening inside | TEXT".to_owned()
        };
        // Even where the tag is a token, a model can spell it out.
        let mut opening = "spelled".to_owned();
        if special_id(tokenizer, OPEN).is_some() {
            opening += &format!(" | TEXT {open}");
        }
        let rules = [
            format!("start: {start}"),
            format!("opening: {opening}"),
            format!("spelled[lazy]: TEXT {}", json!(OPEN)),
            format!(r#"inside: "\n" call "\n" {close}"#),
            self.call_rules("arguments")?,
        ];
        Ok(rules.join("\n") + TEXTS)
    }

    /// The rule `call` and those that it uses. `key` is the model's word for the arguments.
    fn call_rules(&self, key: &str) -> Result<String> {
        let mut calls = Vec::new();
        let mut rules = String::new();
        for (index, tool) in self.callable.iter().enumerate() {
            let function = &tool["function"];
            let start = format!(r#"{{"name": {}, "{key}": "#, function["name"]);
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

fn arguments_schema(function: &Value) -> Result<Value> {
    let mut schema = function["parameters"].clone();
    if schema.is_null() {
        schema = json!({"additionalProperties": false});
    }
    if let Some(object) = schema.as_object_mut() {
        object.entry("type").or_insert("object".into());
    }
    ensure!(
        schema["type"] == "object",
        "the \"parameters\" of the tool {} must be the schema of an object",
        function["name"]
    );
    Ok(schema)
}

/// The tags that are special tokens, which an answer's text would otherwise leave out.
pub(super) fn special_tags(tokenizer: &Tokenizer) -> Vec<u32> {
    let tags = [OPEN, CLOSE].into_iter();
    tags.filter_map(|tag| special_id(tokenizer, tag)).collect()
}

fn special_id(tokenizer: &Tokenizer, tag: &str) -> Option<u32> {
    let is_special = tokenizer.special_spellings().contains(&tag);
    tokenizer.markers_in(tag).pop().filter(|_| is_special)
}
