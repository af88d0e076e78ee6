//! The flag for each setting that the library's errors and notes can name.

use rotary_lm::Setting;

/// Most flags are the setting's own name, with dashes.
pub fn flag(setting: Setting) -> String {
    let name = match setting {
        Setting::MergeLora => return "`rotary merge`".to_owned(),
        Setting::CompareScalings => return "`rotary context`".to_owned(),
        Setting::AnswerFile => return "`rotary generate --out`".to_owned(),
        Setting::Checks => "check",
        Setting::WeightType => "dtype",
        Setting::NoSelfExtend => "no-self-extend",
        Setting::MaxLength => "max-length",
        Setting::Choices => "choices",
        Setting::NoChoices => "no-choices",
        Setting::Columns => "columns",
        Setting::PromptFormat => "prompt-format",
        Setting::CompletionFormat => "completion-format",
        Setting::System => "system",
        Setting::Full => "full",
        Setting::Alone => "alone",
        Setting::AllowedOrigins => "allow-origin",
        Setting::AllowedHosts => "allow-host",
        other => other.name(),
    };
    format!("--{}", name.replace(['_', '.'], "-"))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_setting_is_a_flag_or_a_verb_of_the_program() {
        let mut known = Vec::new();
        for verb in crate::Verb::command().get_subcommands() {
            known.push(format!("`rotary {}`", verb.get_name()));
            let flags = verb.get_arguments().filter_map(clap::Arg::get_long);
            for flag in flags {
                known.extend([
                    format!("--{flag}"),
                    format!("`rotary {} --{flag}`", verb.get_name()),
                ]);
            }
        }
        for &setting in Setting::ALL {
            assert!(known.contains(&flag(setting)), "{setting:?}");
        }
    }
}
