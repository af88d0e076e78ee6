//! The tools that a request offers, and which calls to them it allows.

mod grammar;

use std::collections::HashSet;

use serde_json::{Value, json};

use super::calls::CallReader;
use super::config::MOST_TOOLS;
use super::error::ApiResult;
use super::model::ServedModel;
use crate::data::read_tools;
use crate::error::{Result, ensure, excerpt};
use crate::generate::JsonSchema;
use crate::json::Fields;
use crate::text::{CallFormat, Tokenizer};
use grammar::CallGrammar;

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
    pub(super) fn reader(&self, format: CallFormat) -> Option<CallReader> {
        let most_calls = if self.may_call_several { usize::MAX } else { 1 };
        (!self.offered.is_empty()).then(|| CallReader::new(&self.offered, format, most_calls))
    }

    pub(super) fn allows_one_call(&self) -> bool {
        !self.offered.is_empty() && !self.may_call_several
    }

    /// The tags of calls that are special tokens, which an answer's text would otherwise leave out.
    pub(super) fn special_tags(&self, tokenizer: &Tokenizer, format: CallFormat) -> Vec<u32> {
        let tags = format.all_tags().filter(|_| !self.offered.is_empty());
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
        let mut grammar = CallGrammar::new(&model.pretrained.tokenizer);
        for tool in &self.callable {
            let function = &tool["function"];
            let is_enforced = self.enforces(tool);
            let schema = if is_enforced {
                arguments_schema(function)?
            } else {
                function["parameters"].clone()
            };
            grammar.add_tool(
                function["name"].as_str().unwrap_or_default(),
                &schema,
                is_enforced,
            )?;
        }
        let allows_several = self.may_call_several && !self.must_call;
        let mut calls = model
            .compiler()?
            .compile_lark(grammar.finish(allows_text, allows_several))?;
        for (opening, schema) in &grammar.values {
            calls = calls.with_sets_of(opening, schema);
        }
        Ok(Some(match response_format {
            Some(format) if !self.must_call => calls.or(format),
            _ => calls,
        }))
    }

    fn enforces(&self, tool: &Value) -> bool {
        self.must_call || tool["function"]["strict"] == true
    }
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
