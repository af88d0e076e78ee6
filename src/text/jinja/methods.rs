//! The methods of Python's strings and lists that `minijinja-contrib` lacks.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => {
            let (prefix,): (&str,) = from_args(args)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        (Some(text), "removesuffix") => {
            let (suffix,): (&str,) = from_args(args)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        (Some(text), "partition") => {
            let (separator,): (&str,) = from_args(args)?;
            Ok(match text.split_once(separator) {
                Some((before, after)) => Value::from_iter([before, separator, after]),
                None => Value::from_iter([text, "", ""]),
            })
        }
        (Some(text), "rpartition") => {
            let (separator,): (&str,) = from_args(args)?;
            Ok(match text.rsplit_once(separator) {
                Some((before, after)) => Value::from_iter([before, separator, after]),
                None => Value::from_iter(["", "", text]),
            })
        }
        (Some(text), "rsplit") => {
            let (separator, most): (Option<&str>, Option<i64>) = from_args(args)?;
            let most = most.and_then(|most| usize::try_from(most).ok());
            Ok(Value::from_iter(rsplit(text, separator, most)))
        }
        (Some(_), "index" | "rindex") => {
            let find = method.replace("index", "find");
            let found = pycompat::unknown_method_callback(state, value, &find, args)?;
            if found == Value::from(-1) {
                return Err(failure("substring not found"));
            }
            Ok(found)
        }
        (Some(text), "casefold") => Ok(text.to_lowercase().into()),
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (Value,) = from_args(args)?;
            let found = value.try_iter()?.position(|item| item == wanted);
            found.map(Value::from).ok_or(failure("not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// Splits from the right, at most `most` times. With no separator, any run of white space is one.
fn rsplit<'a>(text: &'a str, separator: Option<&str>, most: Option<usize>) -> Vec<&'a str> {
    let most = most.unwrap_or(text.len());
    let mut parts = Vec::new();
    if let Some(separator) = separator {
        parts.extend(text.rsplitn(most.saturating_add(1), separator));
    } else {
        let mut rest = text.trim_end();
        while parts.len() < most
            && let Some((before, word)) = rest.rsplit_once(char::is_whitespace)
        {
            parts.push(word);
            rest = before.trim_end();
        }
        if !rest.is_empty() {
            parts.push(rest);
        }
    }
    parts.reverse();
    parts
}

pub(super) fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
