//! What tells one run from another.

use serde_json::json;

use super::manifest::{COMPUTE, DROPOUT, Identity, OBJECTIVE, STEPS_WANTED, TOKENS, differences};
use super::plan::Plan;
use super::settings::Schedule;
use super::setup::Setup;
use super::source::RunData;
use crate::error::{Result, ensure};
use crate::nn::LoraConfig;
use crate::ops::Compute;
use crate::pretrained::Pretrained;

pub(super) fn identity(
    setup: &Setup,
    model: &Pretrained,
    data: &RunData,
    plan: &Plan,
    weights: String,
    compute: Compute,
) -> Identity {
    let settings = setup.settings;
    let config = model.decoder.config();
    let attention = &config.attention;
    let rope = config.attention.rope_config();
    let mut scaling = rope.scaling.to_string();
    if let Some(rule) = attention.self_extend {
        scaling += &format!(
            ", and {} (damping {}, sharpness {}, far keys {})",
            rule.describe(),
            rule.damping,
            rule.sharpness,
            rule.sees_far_keys
        );
    }
    // At a constant rate, the steps so far do not depend on how many follow, so a run can be made
    // longer.
    let open_ended = settings.schedule == Schedule::Constant && plan.epochs.is_none();
    let lora = model.decoder.lora_config();
    let dropout = lora.unwrap_or(&setup.job.config.lora).dropout;
    let shape = [
        config.layers,
        attention.width,
        attention.heads,
        config.parameters(),
    ];
    let tokens = Vec::from_iter(data.corpora.iter().map(|corpus| &corpus.fingerprint));
    let held_out: usize = data.valid.iter().map(Vec::len).sum();
    let steps = if open_ended {
        json!("any")
    } else {
        json!(plan.steps)
    };
    let entries = [
        ("model weights", json!(weights)),
        ("model shape", json!(shape)),
        ("initial deviation", json!(config.init_std)),
        ("dtype", json!(setup.job.weight_type().to_string())),
        (COMPUTE, json!(compute)),
        ("rope base", json!(rope.base)),
        ("rope scaling", json!(scaling)),
        ("lora", json!(lora.map(LoraConfig::to_string))),
        (DROPOUT, json!(dropout)),
        (OBJECTIVE, json!(setup.objective.name())),
        (TOKENS, json!(tokens)),
        ("validation examples", json!(held_out)),
        ("seq_len", json!(data.seq_len)),
        ("pack", json!(settings.pack)),
        ("steps", steps),
        (STEPS_WANTED, json!(data.steps_wanted)),
        ("epochs", json!(plan.epochs)),
        ("batch_size x grad_accum", json!(plan.items_per_step)),
        ("lr", json!(plan.lr)),
        ("schedule", json!(settings.schedule)),
        ("warmup_steps", json!(plan.warmup)),
        ("weight_decay", json!(settings.weight_decay)),
        ("betas", json!([settings.beta1, settings.beta2])),
        ("clip_norm", json!(settings.clip_norm)),
        ("seed", json!(settings.seed)),
    ];
    let mut identity = Identity::from_iter(entries.map(|(name, value)| (name.to_owned(), value)));
    if let Some(sampling) = data.sampling {
        identity.insert("samples".into(), sampling.samples.into());
        identity.insert("max_tokens".into(), sampling.max_tokens.into());
    }
    identity
}

/// Ranks must agree on the result, and on every setting that decides when they next wait for each
/// other.
pub(super) fn check_agreement(setup: &Setup, identity: &Identity, plan: &Plan) -> Result<()> {
    let settings = setup.settings;
    let mut ours = identity.clone();
    ours.insert("steps".into(), plan.steps.into());
    ours.insert("eval_every".into(), plan.eval_every.into());
    ours.insert("export".into(), json!(plan.export));
    ours.insert("save_every".into(), settings.save_every.into());
    ours.insert("batch_size".into(), settings.batch_size.into());
    ours.insert("log_samples".into(), settings.log_samples.into());
    let first = setup.ranks.share(0, &ours)?;
    for rank in 1..setup.ranks.size() {
        let theirs = setup.ranks.share(rank, &ours)?;
        let lines = differences(&first, &theirs, ["on rank 0", &format!("on rank {rank}")]);
        ensure!(
            lines.is_empty(),
            "the ranks disagree; give each the same model, data and settings:{lines}"
        );
    }
    Ok(())
}
