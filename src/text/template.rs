//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use super::Message;
use crate::error::{Result, invalid};
use crate::files;
use crate::json::Fields;

const FILE: &str = "chat_template.jinja";
/// A template may run this many instructions, and as many again for every hundred messages.
const FUEL: u64 = 1_000_000;
/// A template may write this much.
const OUTPUT: usize = 8 << 20;

const CHATML: &str = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";
const PLAIN: &str = "{{ bos_token or '' }}{% for m in messages %}{{ '### ' + m.role | capitalize + ':\\n' + m.content }}\
    {{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}";

/// A Jinja template that lays a conversation out as the text that a model was trained on.
///
/// It is compiled when first used, so a model whose template is faulty can still score and complete
/// plain text.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Arc<str>,
    compiled: Arc<OnceLock<Result<Environment<'static>, String>>>,
}

impl ChatTemplate {
    /// A template from its Jinja source.
    pub fn new(source: &str) -> Self {
        Self {
            source: source.into(),
            compiled: Arc::default(),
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

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        path.exists().then(|| Self::named(&path)).transpose()
    }

    pub(super) fn of_model(folder: &Path, settings: &Fields) -> Result<Option<Self>> {
        if let Some(template) = Self::in_folder(folder)? {
            return Ok(Some(template));
        }
        let Some(value) = settings.get("chat_template") else {
            return Ok(None);
        };
        let default = value
            .as_array()
            .and_then(|list| list.iter().find(|entry| entry["name"] == "default"));
        match default.map_or(value, |entry| &entry["template"]).as_str() {
            Some(source) => Ok(Some(Self::new(source))),
            None => Err(settings.refuse(
                "chat_template",
                "expected a template, or a list with one named \"default\"",
            )),
        }
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(FILE), self.source())
    }

    pub(super) fn render<'a>(
        &self,
        messages: &[Message],
        prompt_reply: bool,
        special_tokens: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<String> {
        let compiled = self
            .compiled
            .get_or_init(|| compile(&self.source).map_err(|error| error.to_string()));
        let mut environment = compiled
            .clone()
            .map_err(|error| invalid!("the chat template is faulty: {error}"))?;
        environment.set_fuel(Some(FUEL * (1 + messages.len() as u64 / 100)));
        let mut context: BTreeMap<&str, Value> = special_tokens
            .map(|(name, text)| (name, text.into()))
            .collect();
        context.extend([
            ("messages", Value::from(Serde(messages))),
            ("add_generation_prompt", prompt_reply.into()),
        ]);
        context.extend(["tools", "documents"].map(|name| (name, Value::from(()))));
        let context = Value::from(context);

        let mut out = Bounded(Vec::new());
        let rendered = environment
            .get_template(FILE)
            .and_then(|t| t.render_captured_to(context, &mut out).map(drop));
        rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel | ErrorKind::WriteFailure => {
                invalid!("the chat template does not finish; replace it with --chat-template, or skip it with --raw")
            }
            _ => invalid!("the chat template failed: {error}"),
        })?;
        Ok(String::from_utf8_lossy(&out.0).into_owned())
    }
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_auto_escape_callback(|_| minijinja::AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", super::tojson::tojson);
    environment.add_function("raise_exception", move |message: String| {
        Err::<String, _>(failure(message))
    });
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::Zoned::now())
            .map_err(|error| failure(error.to_string()))
    });
    environment.add_template_owned(FILE, without_generation_tags(source))?;
    Ok(environment)
}

/// transformers' `{% generation %}` block marks text and prints it unchanged, as `{% if true %}`
/// does.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, part)| {
        let tag = part
            .split_once("%}")
            .filter(|_| index > 0)
            .map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => part.replacen("generation", "if true", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
            _ => part.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > OUTPUT {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
