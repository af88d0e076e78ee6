//! Chat templates, and where a model keeps them.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use minijinja::Environment;
use serde_json::Value;

use super::jinja;
use crate::error::{At, Result, ensure, excerpt, invalid};
use crate::files;
use crate::formats::{ModelFiles, TOOL_TEMPLATE_FILE};
use crate::json::Fields;

const CHATML: &str = include_str!("templates/chatml.jinja");
const PLAIN: &str = include_str!("templates/plain.jinja");

/// A Jinja template that lays a conversation out as the text that a model was trained on.
///
/// It is compiled when first used, so a model whose template is faulty can still score and complete
/// plain text.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Arc<str>,
    compiled: Arc<OnceLock<Result<Environment<'static>, String>>>,
    /// The one named `tool_use` in a model's list, which serves conversations with tools.
    for_tools: Option<Box<Self>>,
    /// How older releases read this template, where they did so otherwise.
    in_older_runs: Option<Box<Self>>,
}

impl ChatTemplate {
    /// A template from its Jinja source. As in Jinja2, every line end becomes `\n`.
    pub fn new(source: &str) -> Self {
        Self {
            in_older_runs: source.contains('\r').then(|| Self::verbatim(source).into()),
            ..Self::verbatim(&source.replace("\r\n", "\n").replace('\r', "\n"))
        }
    }

    fn verbatim(source: &str) -> Self {
        Self {
            source: source.into(),
            compiled: Arc::default(),
            for_tools: None,
            in_older_runs: None,
        }
    }

    /// `plain`, which suits any tokenizer with an end token, `chatml`, or the path of a Jinja file.
    pub fn named(name: &Path) -> Result<Self> {
        match name.to_str() {
            Some("plain") => Ok(Self::new(PLAIN)),
            Some("chatml") => Ok(Self::new(CHATML)),
            _ if name.exists() => Ok(Self::new(&files::read_text(name)?)),
            _ => Err(invalid!(
                "the chat template {name:?} is not plain, chatml or a file"
            )),
        }
    }

    /// The template with a default for one of its variables. The default becomes the first line of
    /// the source, so a saved model keeps it, in other tools too.
    ///
    /// ```
    /// use rotary_lm::{ChatTemplate, Tokenizer};
    ///
    /// let template = ChatTemplate::new("{{ 'Think.' if enable_thinking else 'Answer.' }}");
    /// let template = template.with_variable("enable_thinking", &true.into())?;
    /// assert_eq!(Tokenizer::bytes()?.with_template(template).render_chat(&[], true)?, "Think.");
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn with_variable(self, name: &str, value: &Value) -> Result<Self> {
        ensure!(
            self.mentions(name),
            "the chat template has no variable {:?}",
            excerpt(name)
        );
        let value = jinja::literal(value);
        let line =
            format!("{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}");
        Ok(self.after(&line))
    }

    fn after(&self, line: &str) -> Self {
        let after = |other: &Option<Box<Self>>| Some(other.as_ref()?.after(line).into());
        Self {
            for_tools: after(&self.for_tools),
            in_older_runs: after(&self.in_older_runs),
            ..Self::verbatim(&format!("{line}\n{}", self.source))
        }
    }

    /// The template that a run of format version 1 or 2 began with. Those kept carriage returns,
    /// and knew no file of a template for tools.
    pub(crate) fn as_in_older_runs(&self) -> Self {
        let older = self.in_older_runs.as_deref().unwrap_or(self).clone();
        let for_tools = older.for_tools.as_deref().map(Self::as_in_older_runs);
        older.with_tool_template(for_tools)
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether `name` is a whole word of the source.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        let mut words = self
            .source
            .split(|c: char| !c.is_alphanumeric() && c != '_');
        !name.is_empty() && words.any(|word| word == name)
    }

    /// The variables that the template reads and does not set itself.
    pub(crate) fn variables(&self) -> Result<HashSet<String>> {
        let template = self.compiled()?.get_template(jinja::NAME);
        Ok(template.map_or_else(|_| HashSet::new(), |own| own.undeclared_variables(false)))
    }

    pub(super) fn with_tool_template(self, for_tools: Option<Self>) -> Self {
        let with_it = |older: Box<Self>| older.with_tool_template(for_tools.clone()).into();
        Self {
            in_older_runs: self.in_older_runs.map(with_it),
            for_tools: for_tools.map(Box::new),
            ..self
        }
    }

    pub(crate) fn tool_template(&self) -> Option<&Self> {
        self.for_tools.as_deref()
    }

    pub(crate) fn compiled(&self) -> Result<&Environment<'static>> {
        let compile = || jinja::compile(&self.source).map_err(|error| error.to_string());
        let compiled = self.compiled.get_or_init(compile).as_ref();
        compiled.map_err(|error| invalid!("the chat template is faulty: {error}"))
    }

    /// The template of a model, from its own files or else from the tokenizer's `settings`. A list
    /// of templates counts only if one is named `default`.
    pub(super) fn read(files: &ModelFiles, settings: &Fields) -> Result<Option<Self>> {
        let listed = |name: &str| {
            let list = settings.get("chat_template")?.as_array()?;
            let entry = list.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(Self::new)
        };
        let template = match settings.get("chat_template") {
            _ if files.has(jinja::NAME) => Some(Self::new(&files.text(jinja::NAME)?)),
            Some(Value::Array(_)) => listed("default"),
            _ => settings.text("chat_template")?.map(Self::new),
        };
        let Some(mut template) = template else {
            return Ok(None);
        };
        if listed("default").is_some_and(|default| default.source == template.source) {
            template = template.with_tool_template(listed("tool_use"));
        }
        if files.has(TOOL_TEMPLATE_FILE) {
            template = Self {
                for_tools: Some(Self::new(&files.text(TOOL_TEMPLATE_FILE)?).into()),
                in_older_runs: Some(template.as_in_older_runs().into()),
                ..template
            };
        }
        Ok(Some(template))
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        if let Some(for_tools) = &self.for_tools {
            let path = folder.join(TOOL_TEMPLATE_FILE);
            std::fs::create_dir_all(files::folder_of(&path)).at(&path)?;
            files::write(&path, for_tools.source())?;
        }
        files::write(&folder.join(jinja::NAME), self.source())
    }
}
