//! The flags that restrict answers to a list.

use rotary_lm::RecordFormat;

#[derive(clap::Args)]
#[command(next_help_heading = "Choices (a model that was trained on labels remembers them)")]
pub struct ChoiceFlags {
    /// The only answers that there are, as in yes,no,"not sure, ask". Each gets a probability.
    #[arg(long, value_name = "A,B,..", value_parser = list, allow_hyphen_values = true)]
    choices: Option<List>,
    /// Allow any answer, even if the model or the data has labels.
    #[arg(long, conflicts_with = "choices")]
    no_choices: bool,
}

#[derive(Clone)]
struct List(Vec<String>);

/// One row of CSV. Spaces around a choice are dropped, unless the first choice starts with one.
fn list(text: &str) -> Result<List, String> {
    let keeps_spaces = text.starts_with(' ');
    let text = if keeps_spaces {
        text.to_owned()
    } else {
        text.replace(", \"", ",\"")
    };
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true);
    let mut choices = Vec::new();
    for row in reader
        .from_reader(text.trim_end_matches(',').as_bytes())
        .records()
    {
        let row = row.map_err(|error| error.to_string())?;
        choices.extend(
            row.iter()
                .map(|own| if keeps_spaces { own } else { own.trim() }.to_owned()),
        );
    }
    if choices.len() < 2 {
        return Err("expected two or more, with commas between them".to_owned());
    }
    Ok(List(choices))
}

impl ChoiceFlags {
    pub fn apply(&self, format: &mut RecordFormat) {
        let given = self.choices.clone().map(|list| list.0);
        format.choices = given.or(self.no_choices.then(Vec::new));
    }
}
