//! A run computes a prefix that its records share only once, and that changes no result.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::module::Module;
use burn::tensor::Tensor;
use rotary_lm::nn::{BatchPlan, LayerState, Linear, LinearConfig, TokenMixer};
use rotary_lm::{
    Compute, LoadOptions, Message, Record, Role, RopeOverride, ScalingKind, Start, TrainJob,
};
use serde_json::json;

use crate::support::*;
use crate::training::metric;

/// Four chats with one system turn. Two of the questions start alike, and one chat comes twice.
fn tickets() -> Vec<Record> {
    let chat = |(question, answer): (&str, &str)| {
        let turns = [
            (Role::System, &"the salt in the sea says no, ".repeat(3)[..]),
            (Role::User, question),
            (Role::Assistant, answer),
        ];
        Record::chat(turns.map(|(role, text)| Message::new(role, text)).to_vec())
    };
    let texts = [
        ("the user says yes", "no"),
        ("the user says no", "yes yes"),
        ("salt", "sea"),
        ("salt", "sea"),
    ];
    texts.map(chat).into()
}

fn job(scratch: &Scratch, start: Start, out: &str, batch_size: usize) -> TrainJob {
    let mut job = TrainJob::from_records(start, tickets(), scratch.path(out));
    let settings = &mut job.config.training;
    settings.steps = Some(3);
    settings.lr = Some(0.003);
    settings.seq_len = Some(512);
    settings.valid_fraction = Some(0.0);
    settings.pack = false;
    settings.compute = Compute::F32;
    settings.batch_size = batch_size;
    settings.grad_accum = 4 / batch_size;
    job
}

#[test]
fn a_batch_trains_as_its_records_do_one_by_one() {
    let self_extend = RopeOverride::default().with_scaling(ScalingKind::SelfExtend, 4.0);
    let short = json!({"max_position_embeddings": 16});
    let window = json!({"model_type": "mistral", "sliding_window": 9});
    for (changes, rope, dropout) in [
        (json!({}), RopeOverride::default(), None),
        (json!({}), RopeOverride::default(), Some(0.3)),
        (window, RopeOverride::default(), None),
        (short, self_extend, Some(0.0)),
    ] {
        let scratch = Scratch::new();
        let options = LoadOptions::new(scratch.model_with("chat", &changes)).with_rope(rope);
        let [alone, together] = [1, 4].map(|batch_size| {
            let start = if dropout.is_some() {
                Start::Lora
            } else {
                Start::Full
            };
            let mut job = job(
                &scratch,
                start(options.clone()),
                &batch_size.to_string(),
                batch_size,
            );
            job.config.lora.dropout = dropout.unwrap_or(0.0);
            job.run(&device(), &()).unwrap();
            job.out
        });
        for (name, tolerance) in [("train_loss", PARITY), ("grad_norm", 1e-3)] {
            assert_close(
                &metric(&together, name),
                &metric(&alone, name),
                tolerance,
                &changes,
            );
        }
        assert_same_tensors(&folder_tensors(&together), &folder_tensors(&alone), 2e-4);
    }
}

/// Notes how many rows its last pass had.
#[derive(Module, Debug)]
struct RowCounter {
    linear: Linear,
    #[module(skip)]
    rows: Arc<AtomicUsize>,
}

impl TokenMixer for RowCounter {
    fn mix(&self, x: Tensor<2>, _: &BatchPlan, _: &mut [&mut LayerState]) -> Tensor<2> {
        if x.is_autodiff() {
            self.rows.store(x.dims()[0], Relaxed);
        }
        self.linear.forward(x)
    }
}

#[test]
fn a_pass_has_one_row_for_each_distinct_prefix() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let rows = Arc::new(AtomicUsize::new(0));
    let mut decoder = model.decoder().clone();
    let linear = LinearConfig::new(24, 24).init(&device()).unwrap();
    decoder
        .set_mixer(
            0,
            RowCounter {
                linear,
                rows: rows.clone(),
            },
        )
        .unwrap();
    let job = job(
        &scratch,
        model.with_decoder(decoder).unwrap().into(),
        "out",
        4,
    );

    let mut prefixes = std::collections::HashSet::new();
    for record in tickets() {
        let mut one = job.clone();
        one.records = vec![record];
        let tokens = one
            .dry_run(&device(), &())
            .unwrap()
            .examples
            .remove(0)
            .tokens;
        prefixes.extend((1..tokens.len()).map(|len| tokens[..len].to_vec()));
    }
    job.run(&device(), &()).unwrap();
    assert_eq!(rows.load(Relaxed), prefixes.len());
}
