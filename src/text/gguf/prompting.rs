//! llama.cpp knows nothing of a [`RecordFormat`]. So an exported chat template starts with a part
//! that adds the system turn and the prompt's format, as training did.

use crate::text::{RecordFormat, jinja};

/// Ends that part.
const MARK: &str = "{# The template of the base model follows. #}\n";

/// What goes before a chat template, which may be nothing.
pub(super) fn preamble(format: &RecordFormat) -> String {
    let literal = |text: &str| jinja::literal(&text.into());
    let mut source = String::new();
    if let Some([before, after]) = format.around_prompt() {
        let [before, after] = [literal(&before), literal(&after)];
        source += &format!(
            r#"{{%- set formatted = namespace(turns=[]) -%}}
{{%- for turn in messages -%}}
  {{%- if turn.role == "user" and not (turn.content.startswith({before}) and turn.content.endswith({after})) -%}}
    {{%- set formatted.turns = formatted.turns + [{{"role": "user", "content": {before} + turn.content + {after} }}] -%}}
  {{%- else -%}}
    {{%- set formatted.turns = formatted.turns + [turn] -%}}
  {{%- endif -%}}
{{%- endfor -%}}
{{%- set messages = formatted.turns -%}}
"#
        );
    }
    if let Some(system) = format.system.as_deref().map(literal) {
        source += &format!(
            r#"{{%- if messages and messages[0].role != "system" -%}}
  {{%- set messages = [{{"role": "system", "content": {system} }}] + messages -%}}
{{%- endif -%}}
"#
        );
    }
    if source.is_empty() {
        source
    } else {
        source + MARK
    }
}

/// An exported template as it was before. The file has the format too, under a key of ours.
pub(super) fn without_preamble(source: &str) -> &str {
    source.rsplit_once(MARK).map_or(source, |(_, own)| own)
}

impl RecordFormat {
    /// The words before and after a user's text, if the prompt's format has any, and does nothing
    /// but add them.
    pub(crate) fn around_prompt(&self) -> Option<[String; 2]> {
        // JSON would escape its quote.
        const PROBE: &str = "\u{F8FE}\"";
        let formatted = self.format_prompt(PROBE).filter(|text| text != PROBE)?;
        let parts = Vec::from_iter(formatted.split(PROBE).map(str::to_owned));
        parts.try_into().ok()
    }

    /// Whether the prompt's format does more than [`RecordFormat::around_prompt`] can tell.
    pub(crate) fn needs_columns(&self) -> bool {
        self.around_prompt().is_none() && self.format_prompt("a").is_none_or(|text| text != "a")
    }
}
