//! A chat template in Go's language, which is what Ollama runs.
//!
//! Jinja is not translated. A few conversations go through it, and the text around their contents
//! becomes the Go template, if that then gives what Jinja does for longer ones.

use super::message::{Message, Role};
use super::tokenizer::Tokenizer;

/// Stands for a turn's content. No template has a reason to write it.
const MARK: &str = "\u{F8FE}";

/// What a template writes around the contents.
struct Frame {
    /// Before the first question, where there is no system turn.
    opening: String,
    /// Before and after the system turn, where the template takes one.
    system: Option<[String; 2]>,
    before_answer: String,
    after_answer: String,
    /// After the last question.
    closing: String,
}

impl Frame {
    fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let around = |roles: &[Role]| {
            let turns = Vec::from_iter(roles.iter().map(|&role| Message::new(role, MARK)));
            let text = tokenizer.render_chat(&turns, true).ok()?;
            Some(Vec::from_iter(text.split(MARK).map(str::to_owned)))
        };
        let exchange = around(&[Role::User, Role::Assistant, Role::User])?;
        let [opening, before_answer, after_answer, closing] = exchange.try_into().ok()?;
        let with_system = around(&[Role::System, Role::User]);
        let with_system = with_system.and_then(|parts| <[String; 3]>::try_from(parts).ok());
        let frame = Self {
            opening,
            system: with_system.map(|[before, after, _]| [before, after]),
            before_answer,
            after_answer,
            closing,
        };
        frame.agrees_with(tokenizer).then_some(frame)
    }

    fn agrees_with(&self, tokenizer: &Tokenizer) -> bool {
        let mut starts = vec![(Vec::new(), self.opening.clone())];
        if let Some([before, after]) = &self.system {
            let turn = Message::new(Role::System, "Be brief.");
            starts.push((vec![turn], format!("{before}Be brief.{after}")));
        }
        for (mut turns, mut text) in starts {
            for round in 1..=3 {
                let question = format!("Question {round}?");
                text += &question;
                turns.push(Message::new(Role::User, question));
                if tokenizer.render_chat(&turns, true).ok()
                    != Some(format!("{text}{}", self.closing))
                {
                    return false;
                }
                let answer = format!("Answer {round}.");
                text += &format!("{}{answer}{}", self.before_answer, self.after_answer);
                turns.push(Message::new(Role::Assistant, answer));
            }
        }
        true
    }
}

/// An action that writes `text` as it is. It holds no quote but its own two, so it cannot end a
/// Modelfile's string either.
fn literal(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\n' => escaped += "\\n",
            '"' | '\\' => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ if c.is_control() => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    format!("{{{{- \"{escaped}\" }}}}")
}

impl Tokenizer {
    /// The chat template for system, user and assistant turns, if it is regular enough.
    /// `added_start` is left out, since Ollama adds it.
    pub(crate) fn go_template(&self, added_start: Option<&str>) -> Option<String> {
        let frame = Frame::of(self)?;
        let first =
            |text: &str| literal(text.strip_prefix(added_start.unwrap_or("")).unwrap_or(text));
        let mut lines = Vec::new();
        if let Some([before, after]) = &frame.system {
            let system = format!("{}{{{{ .System }}}}{}", first(before), literal(after));
            lines.push(format!("{{{{- if .System }}}}{system}"));
            lines.push(format!(
                "{{{{- else }}}}{}{{{{ end }}}}",
                first(&frame.opening)
            ));
        } else {
            lines.push(first(&frame.opening));
        }
        let [before, after] = [&frame.before_answer, &frame.after_answer].map(|text| literal(text));
        lines.extend([
            "{{- range .Messages }}".to_owned(),
            "{{- if eq .Role \"user\" }}{{ .Content }}".to_owned(),
            format!("{{{{- else if eq .Role \"assistant\" }}}}{before}{{{{ .Content }}}}{after}"),
            "{{- end }}".to_owned(),
            "{{- end }}".to_owned(),
            literal(&frame.closing),
        ]);
        Some(lines.join("\n"))
    }
}
