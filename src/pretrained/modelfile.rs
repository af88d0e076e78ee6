//! The Modelfile that takes an exported GGUF file into Ollama.
//!
//! Ollama runs chat templates in Go's language. Jinja is not translated to it. A few conversations go
//! through the Jinja template, and the text around their contents becomes the Go template, if that
//! then gives what Jinja does for longer ones.

use super::model::Pretrained;
use crate::error::{Diagnostic, diagnostic, excerpt};
use crate::text::{Message, RecordFormat, Role, Tokenizer};

/// Stands for a turn's content. No template has a reason to write it.
const MARK: &str = "\u{F8FE}";

impl Pretrained {
    /// `added_start` is the token that Ollama puts before every prompt. What a Modelfile cannot hold
    /// is added to `differences`.
    pub(super) fn modelfile(
        &self,
        file_name: &str,
        added_start: Option<&str>,
        differences: &mut Vec<Diagnostic>,
    ) -> String {
        let mut lines = vec![format!("FROM \"./{file_name}\"")];
        let format = &self.record_format;
        if self.tokenizer.template().is_none() {
            lines.push("TEMPLATE \"\"\"{{ .Prompt }}\"\"\"".to_owned());
        } else if let Some(frame) = Frame::of(&self.tokenizer, format) {
            let template = frame.go_template(format, added_start);
            lines.push(format!("TEMPLATE \"\"\"{template}\"\"\""));
            // The template has the system turn as its default too, and can hold any text.
            let system = format.system.as_deref().and_then(modelfile_text);
            if let Some(text) = system.filter(|_| frame.system.is_some()) {
                lines.push(format!("SYSTEM {text}"));
            }
        } else {
            differences.push(
                "the chat template is too irregular to be written for Ollama, so the Modelfile needs a TEMPLATE of \
                 your own"
                    .into(),
            );
        }

        let settings = &self.generation;
        let end_tokens = settings.end_tokens.iter();
        let markers = end_tokens.filter_map(|&id| self.tokenizer.marker(id));
        for stop in markers.chain(settings.stop.iter().map(String::as_str)) {
            match modelfile_text(stop) {
                Some(text) => lines.push(format!("PARAMETER stop {text}")),
                None => differences.push(diagnostic!(
                    "a Modelfile cannot hold the stop string {:?}",
                    excerpt(stop)
                )),
            }
        }
        if let Some(count) = settings.max_tokens {
            lines.push(format!("PARAMETER num_predict {count}"));
        }
        // Ollama's own defaults would sample, and penalize repeats.
        let temperature = settings.sample.then(|| settings.temperature.unwrap_or(1.0));
        let penalty = settings.repeat_penalty.unwrap_or(1.0);
        lines.push(format!(
            "PARAMETER temperature {}",
            temperature.unwrap_or(0.0)
        ));
        lines.push(format!("PARAMETER repeat_penalty {penalty}"));
        if settings.sample {
            lines.push(format!("PARAMETER top_k {}", settings.top_k.unwrap_or(0)));
            lines.push(format!("PARAMETER top_p {}", settings.top_p.unwrap_or(1.0)));
            lines.push(format!("PARAMETER min_p {}", settings.min_p.unwrap_or(0.0)));
        }
        let rope = self.decoder.config().attention.rope_config();
        if let Some(length) = rope.scaling.threshold() {
            lines.push(format!("PARAMETER num_ctx {length}"));
        }
        lines.join("\n") + "\n"
    }
}

/// `text` as a value in a Modelfile, if one can hold it. Ollama drops what cannot be printed.
fn modelfile_text(text: &str) -> Option<String> {
    let is_kept = |c: char| "\n\t\"'\\".contains(c) || c.escape_debug().len() == 1;
    let fits = !text.contains("\"\"\"") && text.chars().all(is_kept);
    fits.then(|| format!("\"\"\"{text}\"\"\""))
}

/// What a template writes around the contents.
struct Frame {
    /// Before the first question, where the user gives no system turn.
    opening: String,
    /// Before and after the system turn, where the template takes one.
    system: Option<[String; 2]>,
    before_answer: String,
    after_answer: String,
    /// After the last question.
    closing: String,
}

impl Frame {
    /// The frame of the tokenizer's template under `format`, if that is regular enough.
    fn of(tokenizer: &Tokenizer, format: &RecordFormat) -> Option<Self> {
        let around = |roles: &[Role]| {
            let mut turns = Vec::from_iter(roles.iter().map(|&role| Message::new(role, MARK)));
            format.add_system_turn(&mut turns);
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
        frame.agrees_with(tokenizer, format).then_some(frame)
    }

    fn agrees_with(&self, tokenizer: &Tokenizer, format: &RecordFormat) -> bool {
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
                format.add_system_turn(&mut turns);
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

    /// The template for system, user and assistant turns. `added_start` is left out, since Ollama
    /// adds it.
    fn go_template(&self, format: &RecordFormat, added_start: Option<&str>) -> String {
        let first =
            |text: &str| literal(text.strip_prefix(added_start.unwrap_or("")).unwrap_or(text));
        let system = match &self.system {
            Some([before, after]) => {
                format!("{}{{{{ .System }}}}{}", first(before), literal(after))
            }
            // Calling a template that does not exist is the one way to fail with words of our own.
            None => "{{ template \"this model takes no system turn\" . }}".to_owned(),
        };
        let [before, after] = [&self.before_answer, &self.after_answer].map(|text| literal(text));
        let lines = [
            format!("{{{{- if .System }}}}{system}"),
            format!("{{{{- else }}}}{}{{{{ end }}}}", first(&self.opening)),
            "{{- range .Messages }}".to_owned(),
            format!("{{{{- if eq .Role \"user\" }}}}{}", question(format)),
            format!("{{{{- else if eq .Role \"assistant\" }}}}{before}{{{{ .Content }}}}{after}"),
            "{{- end }}".to_owned(),
            "{{- end }}".to_owned(),
            literal(&self.closing),
        ];
        lines.join("\n")
    }
}

/// `text` as a string in Go. It holds no quote but its own two, so it cannot end a Modelfile's
/// string either, and nothing that cannot be printed, which Ollama would drop.
fn quoted(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\n' => escaped += "\\n",
            _ if c == '\'' || c.escape_debug().len() == 1 => escaped.push(c),
            ..='\u{FFFF}' => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    format!("\"{escaped}\"")
}

/// An action that writes `text` as it is.
fn literal(text: &str) -> String {
    format!("{{{{- {} }}}}", quoted(text))
}

/// Writes a user's turn in the prompt's format, unless it has that already.
fn question(format: &RecordFormat) -> String {
    const CONTENT: &str = "{{ .Content }}";
    let Some([before, after]) = format.around_prompt() else {
        return CONTENT.to_owned();
    };
    // Go's templates have no test for a start or an end, and no subtraction.
    let is_formatted = format!(
        "and (ge (len .Content) {}) (eq (slice .Content 0 {}) {}) (eq (slice .Content (len (slice .Content {}))) {})",
        before.len() + after.len(),
        before.len(),
        quoted(&before),
        after.len(),
        quoted(&after)
    );
    let [before, after] = [literal(&before), literal(&after)];
    format!(
        "{{{{ if {is_formatted} }}}}{CONTENT}{{{{ else }}}}{before}{CONTENT}{after}{{{{ end }}}}"
    )
}
