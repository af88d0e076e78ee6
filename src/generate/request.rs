//! What goes into an [`Engine`](crate::Engine), and what comes out.

use super::choices::Choices;
use super::completion::Completion;
use super::config::GenerateConfig;
use super::score::TokenScore;
use crate::error::Result;

/// A prompt, and how to answer it.
#[derive(derive_more::Debug)]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    pub(super) config: GenerateConfig,
    pub(super) model: Option<ModelId>,
    #[debug(skip)]
    pub(super) hooks: Vec<Box<dyn LogitsHook>>,
    pub(super) choices: Option<Choices>,
    pub(super) likeliest: usize,
    pub(super) scores_prompt: bool,
    /// Special tokens that the answer's text shows.
    pub(super) spelled: Vec<u32>,
}

impl Request {
    /// A request to the engine's [oldest model](crate::Engine::model).
    pub fn new(prompt: Vec<u32>, config: GenerateConfig) -> Self {
        Self {
            prompt,
            config,
            model: None,
            hooks: Vec::new(),
            choices: None,
            likeliest: 0,
            scores_prompt: false,
            spelled: Vec::new(),
        }
    }

    /// Asks another of the engine's [models](crate::Engine::add_model).
    pub fn with_model(mut self, model: ModelId) -> Self {
        self.model = Some(model);
        self
    }

    /// Adds a hook. Hooks run in the order in which they were added, and then the sampler.
    pub fn with_hook(mut self, hook: impl LogitsHook + 'static) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// Lists the `count` likeliest tokens in each [`TokenScore`].
    pub fn with_likeliest(mut self, count: usize) -> Self {
        self.likeliest = count;
        self
    }

    /// Fills [`Update::prompt_scores`]. The whole prompt is then computed, even if it was seen
    /// before.
    pub fn with_prompt_scores(mut self) -> Self {
        self.scores_prompt = true;
        self
    }

    /// Writes these special tokens into the answer's text, which leaves out all others.
    #[cfg(feature = "serve")]
    pub(crate) fn with_spelled_tokens(self, spelled: Vec<u32>) -> Self {
        Self { spelled, ..self }
    }
}

/// Changes the logits before a token is chosen from them. A closure with the arguments of
/// [`apply`](LogitsHook::apply) is one.
///
/// It is called once for each token of the answer, in order, and never for a rejected draft token.
pub trait LogitsHook: Send + Sync {
    /// `answer` is the new tokens so far. Minus infinity rules a token out. An error ends this
    /// request, and no other.
    fn apply(&mut self, answer: &[u32], logits: &mut [f32]) -> Result<()>;
}

impl<F: FnMut(&[u32], &mut [f32]) -> Result<()> + Send + Sync> LogitsHook for F {
    fn apply(&mut self, answer: &[u32], logits: &mut [f32]) -> Result<()> {
        self(answer, logits)
    }
}

/// Names a request in its engine. Later requests have larger ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Names a model in its engine. The default is the one that the engine was made with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ModelId(pub(super) usize);

/// What one step added to one request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// The request.
    pub id: RequestId,
    /// The text that has become certain. The pieces join to [`Completion::text`].
    pub text: String,
    /// The new tokens. Their text may come later, if it could be the start of a stop text.
    pub tokens: Vec<TokenScore>,
    /// The next tokens of the prompt, from its second on, if their scores
    /// [were asked for](Request::with_prompt_scores).
    pub prompt_scores: Vec<TokenScore>,
    /// The whole answer or the failure, in a request's last update.
    pub outcome: Option<Result<Completion>>,
}
