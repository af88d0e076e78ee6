//! Lists and dicts as Python prints them, which is how pandas and `datasets` put them in CSV.
//!
//! NumPy's forms are among them: `array([1, 2], dtype=object)`, `np.int64(1)`, and a list with only
//! white space between its items.

use serde_json::{Map, Value};

use super::exact;

/// The same limit as `serde_json` has.
const DEPTH: usize = 128;

/// The list or dict that `text` prints, if it holds nothing that JSON cannot.
pub(crate) fn parse_python(text: &str) -> Option<Value> {
    let mut parser = Parser(text.trim());
    if !parser.0.starts_with(['[', '{']) {
        return None;
    }
    let value = parser.value(0)?;
    parser.0.is_empty().then_some(value)
}

/// The names and the arguments in the list of calls that `text` starts with, such as `[f(a=1), g()]`, and
/// the text after it.
#[cfg(feature = "serve")]
pub(crate) fn parse_python_calls(text: &str) -> Option<(Vec<(&str, Value)>, &str)> {
    let mut parser = Parser(text);
    parser.expect("[")?;
    let mut calls = Vec::new();
    while !parser.takes("]") {
        let name = parser.until('(')?;
        let mut arguments = Map::new();
        while !parser.takes(")") {
            arguments.insert(parser.until('=')?.to_owned(), parser.argument()?);
            parser.takes(",");
        }
        calls.push((name, arguments.into()));
        parser.takes(",");
    }
    Some((calls, parser.0))
}

#[cfg(feature = "serve")]
impl<'a> Parser<'a> {
    /// The text before `mark`, which is taken too.
    fn until(&mut self, mark: char) -> Option<&'a str> {
        let (before, after) = self.0.split_once(mark)?;
        self.0 = after;
        Some(before.trim())
    }

    /// LFM2's templates put a string between quotes without escaping it. So where that is no Python, it
    /// ends at the first quote that the next argument or the end of the call follows.
    fn argument(&mut self) -> Option<Value> {
        let is_end = |rest: &str| {
            let mut next = Parser(rest);
            if next.takes(")") {
                return next.takes(",") || next.takes("]");
            }
            next.takes(",")
                && next
                    .until('=')
                    .is_some_and(|key| !key.contains(['\'', '"', ',', '(']))
        };
        let text = self.0.trim_start();
        if let Some(value) = self.value(0).filter(|_| is_end(self.0)) {
            return Some(value);
        }
        let quote = text.chars().next().filter(|&c| c == '\'' || c == '"')?;
        let mut ends = text.match_indices(quote).skip(1).map(|(at, _)| at);
        let end = ends.find(|&at| is_end(&text[at + 1..]))?;
        self.0 = &text[end + 1..];
        Some(text[1..end].into())
    }
}

/// The text that is still to be read.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    /// Takes `mark` if it comes next.
    fn takes(&mut self, mark: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(mark);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn expect(&mut self, mark: &str) -> Option<()> {
        self.takes(mark).then_some(())
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > DEPTH {
            None
        } else if self.takes("[") {
            self.items("]", depth).map(Value::from)
        } else if self.takes("(") {
            self.items(")", depth).map(Value::from)
        } else if self.takes("{") {
            self.members(depth).map(Value::from)
        } else if self.takes("'") {
            self.string('\'').map(Value::from)
        } else if self.takes("\"") {
            self.string('"').map(Value::from)
        } else {
            self.named(depth)
        }
    }

    fn items(&mut self, close: &str, depth: usize) -> Option<Vec<Value>> {
        let mut items = Vec::new();
        while !self.takes(close) {
            items.push(self.value(depth + 1)?);
            self.takes(",");
        }
        Some(items)
    }

    fn members(&mut self, depth: usize) -> Option<Map<String, Value>> {
        let mut members = Map::new();
        while !self.takes("}") {
            let key = match self.value(depth + 1)? {
                Value::String(key) => key,
                other => exact::to_string(&other),
            };
            self.expect(":")?;
            members.insert(key, self.value(depth + 1)?);
            self.takes(",");
        }
        Some(members)
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_.+-".contains(c));
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    /// A constant, a number, or a value inside a call that names its type.
    fn named(&mut self, depth: usize) -> Option<Value> {
        match self.word() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" | "nan" => Some(Value::Null),
            name if name == "array" || name == "list" || name.starts_with("np.") => {
                self.expect("(")?;
                let value = self.value(depth + 1)?;
                // Any further arguments give the type and the shape.
                if self.takes(", shape=") {
                    self.value(depth + 1)?;
                }
                self.0 = self.0.split_once(')')?.1;
                Some(value)
            }
            // NumPy prints the float 2 as `2.`.
            number if number.ends_with('.') => exact::parse(&format!("{number}0")).ok(),
            number => exact::parse(&number.replace(".e", ".0e")).ok(),
        }
    }

    /// The rest of a string, after its opening quote.
    fn string(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        let mut chars = self.0.chars();
        loop {
            text.push(match chars.next()? {
                c if c == quote => break,
                '\\' => match chars.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'b' => '\u{8}',
                    'f' => '\u{c}',
                    'x' => code_point(&mut chars, 2)?,
                    'u' => code_point(&mut chars, 4)?,
                    'U' => code_point(&mut chars, 8)?,
                    c @ ('\\' | '\'' | '"') => c,
                    _ => return None,
                },
                c => c,
            });
        }
        self.0 = chars.as_str();
        Some(text)
    }
}

fn code_point(chars: &mut impl Iterator<Item = char>, digits: usize) -> Option<char> {
    let hex = String::from_iter(chars.take(digits));
    char::from_u32(u32::from_str_radix(&hex, 16).ok()?)
}
