//! Quoting for the user's shell, in commands that are printed to be copied.

use std::env;
use std::path::Path;

/// PowerShell takes typographic quotes for plain ones.
const SINGLE_QUOTES: [char; 5] = ['\'', '‘', '’', '‚', '‛'];

/// A text as one word for the user's shell.
pub fn quoted(text: impl AsRef<Path>) -> String {
    let text = text.as_ref().to_string_lossy().replace('\0', "");
    // Git Bash sets `MSYSTEM`, and cmd sets `PROMPT`.
    if !cfg!(windows) || env::var_os("MSYSTEM").is_some() {
        let word = shlex::try_quote(&text).expect("only a NUL cannot be quoted");
        word.into_owned()
    } else if is_plain_on_windows(&text) {
        text
    } else if env::var_os("PROMPT").is_some() {
        for_cmd(&text)
    } else {
        for_powershell(&text)
    }
}

fn is_plain_on_windows(text: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || r"\/:._-".contains(c);
    !text.is_empty() && text.chars().all(is_plain)
}

fn for_powershell(text: &str) -> String {
    let mut word = String::from("'");
    for c in text.chars() {
        word.push(c);
        if SINGLE_QUOTES.contains(&c) {
            word.push(c);
        }
    }
    word + "'"
}

fn for_cmd(text: &str) -> String {
    let mut word = String::from('"');
    // A program halves the backslashes that come before a quote.
    let push_after_backslashes = |word: &mut String, quote: &str| {
        let backslashes = word.len() - word.trim_end_matches('\\').len();
        *word += &"\\".repeat(backslashes);
        *word += quote;
    };
    for c in text.chars() {
        match c {
            '"' => push_after_backslashes(&mut word, r#""""#),
            // cmd expands a variable even between quotes, where it takes no escape.
            '%' => push_after_backslashes(&mut word, r#""^%""#),
            // No word can hold a line break, which would start another command.
            '\r' | '\n' => word.push(' '),
            _ => word.push(c),
        }
    }
    push_after_backslashes(&mut word, "\"");
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_stays_one_word_in_the_shells_of_windows() {
        assert!(is_plain_on_windows(r"C:\runs\café-1"));
        let cases = [
            ("", "''", r#""""#),
            (r"my runs\", r"'my runs\'", r#""my runs\\""#),
            ("it's ‘$x’", "'it''s ‘‘$x’’'", r#""it's ‘$x’""#),
            (r#"a\"&b"#, r#"'a\"&b'"#, r#""a\\""&b""#),
            ("5%PATH%", "'5%PATH%'", r#""5"^%"PATH"^%"""#),
            ("a\nb", "'a\nb'", r#""a b""#),
        ];
        for (text, powershell, cmd) in cases {
            assert!(!is_plain_on_windows(text));
            assert_eq!(for_powershell(text), powershell);
            assert_eq!(for_cmd(text), cmd);
        }
    }
}
