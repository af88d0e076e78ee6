//! Commands for the user to copy.

use std::path::Path;

use rotary_lm::{AnswerKind, Start, TrainJob, TrainReport};

use crate::shell::quoted;

/// The stem of a path, in the characters that Ollama allows.
pub fn plain_name(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let words = stem.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    if name.is_empty() {
        "model".to_owned()
    } else {
        name
    }
}

/// What to do with the result of a fine-tune.
pub fn after_finetune(job: &TrainJob, report: &TrainReport) -> String {
    let flag = match job.start {
        Start::Lora(_) => "--adapter",
        _ => "-m",
    };
    let result = format!("{flag} {}", quoted(&job.out));
    let mut commands = Vec::new();
    let name = plain_name(&job.out);
    if report
        .answer_kind
        .is_none_or(|kind| kind == AnswerKind::FreeText)
    {
        commands.push(format!("generate {result} -p PROMPT"));
        commands.extend(report.answer_kind.map(|_| format!("chat {result}")));
    } else {
        let is_workbook = job
            .data
            .extension()
            .is_some_and(|own| own.eq_ignore_ascii_case("xlsx"));
        let ending = if is_workbook { "xlsx" } else { "csv" };
        let settings = &job.config.training;
        // `evaluate` takes one check.
        if let Some(held_out) = report
            .held_out
            .as_ref()
            .filter(|_| settings.checks.len() < 2)
        {
            // A folder may have a test split, which is not what the run held out.
            let mut data = String::new();
            if !held_out.is_file() {
                data = format!(" --data {}", quoted(held_out));
                if job.data_options.encoding != Default::default() {
                    data += &format!(" --encoding {}", job.data_options.encoding);
                }
            }
            if let [check] = &settings.checks[..] {
                data += &format!(" --check {}", quoted(check.to_string()));
            }
            if let Some(limit) = settings.max_tokens {
                data += &format!(" --max-tokens {limit}");
            }
            commands.push(format!("evaluate {result}{data} --out misses.{ending}"));
        }
        commands.push(format!("generate {result} -p PROMPT"));
        commands.push(format!(
            "generate {result} --prompts NEW.{ending} --out answers.{ending}"
        ));
    }
    commands.push(format!("export {result} --out {name}.gguf"));
    commands.push(format!("serve {result}"));
    format!("\nNext:\n  rotary {}\n", commands.join("\n  rotary "))
}
