//! MiniJinja, made to behave as the Jinja that transformers sets up.

mod methods;
mod source;
mod tojson;
mod values;

use itertools::Itertools;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, Value};
use serde_json::json;

use methods::failure;
pub(super) use tojson::dumps;
pub(super) use values::value_of;

/// The name of the one template in an environment. Errors quote it.
pub(super) const NAME: &str = "chat_template.jinja";

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()?;
    environment.set_syntax(syntax);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(methods::call);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_function("raise_exception", |message: String| {
        Err::<String, _>(failure(message))
    });
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(&format, &jiff::Zoned::now()).map_err(failure)
    });
    environment.add_template_owned(NAME, source::translate(source))?;
    Ok(environment)
}

/// Python cannot iterate over `None`.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// To Jinja, whatever has a length and can be indexed is a sequence.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | String | Map | Undefined)
}

/// `value` as a Jinja expression.
pub(super) fn literal(value: &serde_json::Value) -> String {
    use serde_json::Value::{Array, Null, Object};
    let member = |(key, item): (&String, _)| format!("{}: {}", json!(key), literal(item));
    match value {
        Null => "none".to_owned(),
        Array(items) => format!("[{}]", items.iter().map(literal).join(", ")),
        Object(map) => format!("{{ {} }}", map.iter().map(member).join(", ")),
        plain => plain.to_string(),
    }
}
