//! The settings that errors and notes can name.

macro_rules! settings {
    ($($variant:ident $name:literal of $owner:literal,)+) => {
        /// A setting that a [`Diagnostic`](super::Diagnostic) names, or a method that it suggests.
        /// An application can show it under its own name, such as a flag or the label of a field.
        // It has no `Display`, so that `format!` cannot reduce it to text by mistake.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Setting {
            $(#[doc = concat!("`", $name, "` of `", $owner, "`.")] $variant,)+
        }

        impl Setting {
            /// Every setting.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in the library, such as `rope.base`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

settings! {
    Model "model" of "LoadOptions",
    Adapter "adapter" of "LoadOptions",
    AnyBase "any_base" of "LoadOptions",
    WeightType "weight_type" of "LoadOptions",
    Compute "compute" of "LoadOptions",
    CacheDtype "cache_dtype" of "LoadOptions",
    ChatTemplate "chat_template" of "LoadOptions",
    ForgetFormat "forget_format" of "LoadOptions",
    PlainDecoding "plain_decoding" of "LoadOptions",
    RopeBase "rope.base" of "LoadOptions",
    RopeScaling "rope.scaling" of "LoadOptions",
    RopeScale "rope.scale" of "LoadOptions",
    RopeWindow "rope.window" of "LoadOptions",
    NoSelfExtend "rope.no_self_extend" of "LoadOptions",
    MaxLength "rope.max_length" of "LoadOptions",

    Encoding "encoding" of "DataOptions",
    TrustQuotes "trust_quotes" of "DataOptions",
    Sheet "sheet" of "DataOptions",
    Choices "format.choices" of "DataOptions",
    NoChoices "format.without_choices" of "DataOptions",
    Columns "format.columns" of "DataOptions",
    PromptFormat "format.prompt" of "DataOptions",
    CompletionFormat "format.completion" of "DataOptions",
    System "format.system" of "DataOptions",

    Full "Start::Full" of "TrainJob",
    Data "data" of "TrainJob",
    Valid "valid" of "TrainJob",
    Out "out" of "TrainJob",
    Resume "resume" of "TrainJob",
    Objective "objective" of "Training",
    Beta "beta" of "Training",
    Checks "checks" of "Training",
    CheckWeights "check_weights" of "Training",
    GroupSize "samples" of "Training",
    MaxTokens "max_tokens" of "Training",
    LogSamples "log_samples" of "Training",
    Teacher "teacher" of "TrainJob",
    Steps "steps" of "Training",
    Lr "lr" of "Training",
    BatchSize "batch_size" of "Training",
    GradAccum "grad_accum" of "Training",
    Recompute "recompute" of "Training",
    SeqLen "seq_len" of "Training",
    SkipLong "skip_long" of "Training",
    ValidFraction "valid_fraction" of "Training",
    Export "export" of "Training",
    MaxTime "max_time" of "Training",
    Alone "Ranks::alone" of "TrainJob::run_among",

    ApiKey "api_key" of "ServerConfig",
    NoApiKey "no_api_key" of "ServerConfig",
    AllowedOrigins "allowed_origins" of "ServerConfig",
    AllowedHosts "allowed_hosts" of "ServerConfig",
    MaxQueue "max_queue" of "ServerConfig",

    AllowDifferences "allow_differences" of "ExportOptions",
    IncludeTrained "include_trained" of "EvaluateConfig",
    Check "check" of "EvaluateConfig",
    JsonSchema "json_schema" of "AnswerOptions",
    Samples "samples" of "AnswerOptions",
    Raw "raw" of "Pretrained::read_prompts",
    AnswerFile "answer_file" of "Engine",
    MergeLora "merge_lora" of "Decoder",
    CompareScalings "compare_scalings" of "Pretrained",
}

impl Setting {
    /// Its name between backticks, which is how messages show it by default.
    pub fn quoted(self) -> String {
        format!("`{}`", self.name())
    }
}
