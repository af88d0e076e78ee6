//! Stepping an engine until some requests have their answers.

use std::collections::{HashMap, VecDeque};

use super::Engine;
use crate::error::{Result, ensure};
use crate::generate::completion::Completion;
use crate::generate::request::Request;
use crate::watcher::Watcher;

impl Engine {
    /// Runs `requests` to their ends on an idle engine, and returns the answers in their order.
    /// `on_text` is given a request's index and each new piece of its answer. One failure fails all.
    /// If the watcher interrupts, the answers so far are returned.
    pub fn complete(
        &mut self,
        requests: Vec<Request>,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> Result<Vec<Completion>> {
        ensure!(self.is_idle(), "the engine still has other requests");
        let answers = self.try_complete(requests, on_text, watcher);
        self.cancel_all();
        answers
    }

    fn try_complete(
        &mut self,
        requests: Vec<Request>,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> Result<Vec<Completion>> {
        let first = self.requests_added;
        let mut answers = vec![None; requests.len()];
        for request in requests {
            self.add(request)?;
        }
        while !self.is_idle() {
            let updates = if watcher.interrupted() {
                self.cancel_all()
            } else {
                self.step(watcher)
            };
            for update in updates {
                let index = (update.id.0 - first) as usize;
                if !update.text.is_empty() {
                    on_text(index, &update.text);
                }
                answers[index] = update.outcome.transpose()?;
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// [`Engine::complete`] in bounded memory, for any number of requests. It takes each when there is room
    /// for it, and hands on the answers in their order. `None` stands for a blank prompt, and gets an
    /// empty answer. If the watcher interrupts, the answers that have begun are handed on as they are.
    pub fn complete_each(
        &mut self,
        requests: impl IntoIterator<Item = Result<Option<Request>>>,
        on_answer: &mut dyn FnMut(Completion) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        ensure!(self.is_idle(), "the engine still has other requests");
        let outcome = self.try_complete_each(&mut requests.into_iter().fuse(), on_answer, watcher);
        self.cancel_all();
        outcome
    }

    fn try_complete_each(
        &mut self,
        requests: &mut dyn Iterator<Item = Result<Option<Request>>>,
        on_answer: &mut dyn FnMut(Completion) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        /// The most answers that wait for an earlier one.
        const MOST_HELD: usize = 4096;
        let mut answers = VecDeque::new();
        let mut handed_on = 0;
        // Each running request's index among all.
        let mut running = HashMap::new();
        loop {
            while running.len() < self.scheduler.config.max_sequences
                && answers.len() < running.len() + MOST_HELD
                && !watcher.interrupted()
                && let Some(request) = requests.next()
            {
                let index = handed_on + answers.len();
                match request? {
                    Some(request) => {
                        running.insert(self.add(request)?, index);
                        answers.push_back(None);
                    }
                    None => answers.push_back(Some(Completion::default())),
                }
            }
            if answers.is_empty() {
                return Ok(());
            }
            let updates = if watcher.interrupted() {
                self.cancel_all()
            } else {
                self.step(watcher)
            };
            for update in updates {
                if let Some(answer) = update.outcome.transpose()?
                    && let Some(index) = running.remove(&update.id)
                {
                    answers[index - handed_on] = Some(answer);
                }
            }
            while let Some(answer) = answers.pop_front_if(|answer| answer.is_some()).flatten() {
                handed_on += 1;
                on_answer(answer)?;
            }
        }
    }
}
