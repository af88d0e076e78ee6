//! Many requests with the same settings.

use std::path::PathBuf;

use super::choices::Choices;
use super::config::GenerateConfig;
use super::prompt::SamplingOptions;
use super::request::Request;
#[cfg(feature = "schema")]
use super::schema::{JsonSchema, SchemaCompiler};
use crate::data::DataOptions;
use crate::error::{Result, Setting, ensure};
use crate::pretrained::Pretrained;

/// How to answer the prompts of a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AnswerOptions {
    /// How tokens are chosen.
    pub sampling: SamplingOptions,
    /// The answers to each prompt, if not one. With several, a model that is greedy by default samples at
    /// a temperature of 1.
    pub samples: Option<usize>,
    /// Skips the chat template, and the formats and labels that the model remembers.
    pub raw: bool,
    /// A file with a schema that each answer must fit, in place of the labels that the model remembers.
    pub json_schema: Option<PathBuf>,
    /// How to read the prompts. Its format may [restrict the answers](crate::RecordFormat::with_choices).
    pub data_options: DataOptions,
}

/// Makes the requests that some [`AnswerOptions`] ask for, with their schema or their choices.
#[derive(Debug)]
pub struct RequestBuilder {
    model: Pretrained,
    config: GenerateConfig,
    samples: usize,
    choices: Option<Choices>,
    #[cfg(feature = "schema")]
    schema: Option<JsonSchema>,
}

impl RequestBuilder {
    /// Refuses options that contradict each other.
    pub fn new(model: &Pretrained, options: &AnswerOptions) -> Result<Self> {
        let has_schema = options.json_schema.is_some();
        ensure!(
            cfg!(feature = "schema") || !has_schema,
            "a JSON schema needs the `schema` feature"
        );
        let choices = match options.data_options.format.choices.as_deref() {
            None if !options.raw && !has_schema => Choices::of(model)?,
            None | Some([]) => None,
            Some(given) => Some(Choices::new(model, given)?),
        };
        ensure!(
            !has_schema || choices.is_none(),
            "{} and {} both restrict the answer; give one"; Setting::Choices, Setting::JsonSchema
        );

        let samples = options.samples.unwrap_or(1);
        let mut config = model.generate_config(&options.sampling, has_schema);
        if samples > 1 && config.temperature == 0.0 {
            config.temperature = options.sampling.temperature.unwrap_or(1.0);
        }
        config.check()?;
        ensure!(samples > 0, "{} must be at least 1"; Setting::Samples);
        ensure!(
            samples == 1 || config.temperature > 0.0,
            "at a temperature of 0, all {} would be the same"; Setting::Samples
        );
        #[cfg(feature = "schema")]
        let compile = |path| SchemaCompiler::new(model)?.compile_file(path);
        let builder = Self {
            model: model.clone(),
            config,
            samples,
            choices,
            #[cfg(feature = "schema")]
            schema: options.json_schema.as_ref().map(compile).transpose()?,
        };
        builder.check_samples(builder.choices.is_some())?;
        Ok(builder)
    }

    /// The settings of the first request, with its seed.
    pub fn config(&self) -> &GenerateConfig {
        &self.config
    }

    /// The answers to each prompt.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The request for the answer at `index` of all, which decides its seed. `own_choices` are those of a
    /// [multiple-choice record](crate::Prompt::choices), or none.
    pub fn request(
        &self,
        index: usize,
        prompt: Vec<u32>,
        own_choices: &[String],
    ) -> Result<Request> {
        self.restrict(
            Request::new(prompt, self.config.for_prompt(index)),
            own_choices,
        )
    }

    /// Gives a request the schema or the choices.
    pub(crate) fn restrict(&self, request: Request, own_choices: &[String]) -> Result<Request> {
        #[cfg(feature = "schema")]
        if let Some(schema) = &self.schema {
            return Ok(request.with_schema(schema));
        }
        if own_choices.is_empty() {
            return Ok(request.with_choices(&self.choices));
        }
        self.check_samples(true)?;
        Ok(request.with_choices(&Choices::new(&self.model, own_choices)?))
    }

    /// The choices of every request that has none of its own.
    pub(crate) fn choice_list(&self) -> &[String] {
        self.choices.as_ref().map_or(&[], Choices::texts)
    }

    fn check_samples(&self, has_choices: bool) -> Result<()> {
        ensure!(
            self.samples == 1 || !has_choices,
            "the answer is always the likeliest choice, so all {} would be the same; leave that out, or set {}";
            Setting::Samples, Setting::NoChoices
        );
        Ok(())
    }
}
