//! Rewrites the two things in a template's source for which MiniJinja has no hook:
//!
//! - transformers' `{% generation %}` block prints its text unchanged, as `{% if true %}` does.
//! - `'%s of %s' % (a, b)` is `'%s of %s'|format(a, b)`.

pub(super) fn translate(source: &str) -> String {
    let mut out = String::new();
    let mut rest = source;
    while let Some(start) = rest.find('{') {
        out.push_str(&rest[..start]);
        rest = &rest[start..];
        rest = match rest.get(..2) {
            Some("{{") => copy_tag(rest, "}}", &mut out),
            Some("{%") => copy_block_tag(rest, &mut out),
            Some("{#") => copy(rest, rest.find("#}").unwrap_or(rest.len()), &mut out),
            _ => copy(rest, 1, &mut out),
        };
    }
    out + rest
}

/// Copies `len` bytes, and returns the rest.
fn copy<'a>(text: &'a str, len: usize, out: &mut String) -> &'a str {
    out.push_str(&text[..len]);
    &text[len..]
}

fn copy_block_tag<'a>(text: &'a str, out: &mut String) -> &'a str {
    let (inside, _) = text[2..].split_once("%}").unwrap_or_default();
    let (tag, rest) = text.split_at(2 + inside.len());
    match inside.trim_matches(['-', '+']).trim() {
        "generation" => out.push_str(&tag.replace("generation", "if true")),
        "endgeneration" => out.push_str(&tag.replace("endgeneration", "endif")),
        "raw" => return copy(text, text.find("endraw").unwrap_or(text.len()), out),
        _ => return copy_tag(text, "%}", out),
    }
    rest
}

/// Copies a tag as far as `close`, and returns the rest.
fn copy_tag<'a>(text: &'a str, close: &str, out: &mut String) -> &'a str {
    let mut rest = copy(text, 2, out);
    while let Some(next) = rest.chars().next().filter(|_| !rest.starts_with(close)) {
        if next != '"' && next != '\'' {
            rest = copy(rest, next.len_utf8(), out);
            continue;
        }
        rest = copy(rest, string_len(rest), out);
        if let Some(after) = rest.trim_start().strip_prefix('%')
            && !after.starts_with('}')
        {
            let after = after.trim_start();
            let (operand, remainder) = after.split_at(operand_len(after));
            if operand.starts_with('(') && group_len(operand) == operand.len() {
                out.push_str(&format!("|format{operand}"));
            } else {
                out.push_str(&format!("|format({operand})"));
            }
            rest = remainder;
        }
    }
    rest
}

/// The length of the string literal that `text` starts with.
fn string_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

/// The length of the bracketed group that `text` starts with.
fn group_len(text: &str) -> usize {
    let mut depth = 0;
    let mut at = 0;
    while let Some(&byte) = text.as_bytes().get(at) {
        match byte {
            b'"' | b'\'' => at += string_len(&text[at..]) - 1,
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 {
            break;
        }
    }
    at
}

/// The length of a value with its attributes, calls, subscripts and filters, which all bind more
/// tightly than `%`.
fn operand_len(text: &str) -> usize {
    let mut rest = text.strip_prefix('-').unwrap_or(text);
    loop {
        rest = match rest.chars().next() {
            Some('"' | '\'') => &rest[string_len(rest)..],
            Some('(' | '[' | '{') => &rest[group_len(rest)..],
            Some(next) if next.is_alphanumeric() || "._".contains(next) => &rest[next.len_utf8()..],
            _ => match rest.trim_start().strip_prefix('|') {
                Some(filter) => filter.trim_start(),
                None => return text.len() - rest.len(),
            },
        };
    }
}
