//! Chat templates, and where a model keeps them.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use minijinja::Environment;
use serde_json::Value;

use super::jinja;
use crate::error::{Result, ensure, excerpt, invalid};
use crate::files;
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
}

impl ChatTemplate {
    /// A template from its Jinja source.
    pub fn new(source: &str) -> Self {
        Self {
            source: source.into(),
            compiled: Arc::default(),
            for_tools: None,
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
        let with_line = |template: &Self| Self::new(&format!("{line}\n{}", template.source));
        Ok(Self {
            for_tools: self.for_tools.as_deref().map(with_line).map(Box::new),
            ..with_line(&self)
        })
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

    pub(super) fn with_tool_template(self, for_tools: Option<Self>) -> Self {
        Self {
            for_tools: for_tools.map(Box::new),
            ..self
        }
    }

    pub(super) fn tool_template(&self) -> Option<&Self> {
        self.for_tools.as_deref()
    }

    /// The template that serves a conversation with or without tools.
    pub(super) fn choose(&self, has_tools: bool) -> &Self {
        match &self.for_tools {
            Some(template) if has_tools => template,
            _ => self,
        }
    }

    pub(crate) fn compiled(&self) -> Result<&Environment<'static>> {
        let compile = || jinja::compile(&self.source).map_err(|error| error.to_string());
        let compiled = self.compiled.get_or_init(compile).as_ref();
        compiled.map_err(|error| invalid!("the chat template is faulty: {error}"))
    }

    /// The template of a folder, from its own file or else from the tokenizer's `settings`. A list
    /// of templates counts only if one is named `default`.
    pub(super) fn in_folder(folder: &Path, settings: &Fields) -> Result<Option<Self>> {
        let listed = |name: &str| {
            let list = settings.get("chat_template")?.as_array()?;
            let entry = list.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(Self::new)
        };
        let path = folder.join(jinja::NAME);
        let template = match settings.get("chat_template") {
            _ if path.exists() => Some(Self::named(&path)?),
            Some(Value::Array(_)) => listed("default"),
            _ => settings.text("chat_template")?.map(Self::new),
        };
        Ok(template.map(|mut template| {
            if listed("default").is_some_and(|default| default.source == template.source) {
                template.for_tools = listed("tool_use").map(Box::new);
            }
            template
        }))
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(jinja::NAME), self.source())
    }
}
