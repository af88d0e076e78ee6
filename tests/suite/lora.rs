//! LoRA on a decoder, in a loop of one's own.

use burn::module::{Module, ParamGroup};
use burn::optim::{AdamWConfig, GradientsParams};
use rotary_lm::{
    Decoder, DecoderCache, LoadOptions, LoraConfig, RopeOverride, ScalingKind, Source, WeightType,
};

use crate::own_model::leave_for_transformers;
use crate::support::*;

fn adapter(name: &str) -> (Source, Vec<f32>) {
    let all = cases("adapters.jsonl");
    let case = all.iter().find(|case| case["adapter"] == name).unwrap();
    (
        Source::new(fixture("adapters").join(name)),
        list(&case["logprobs"]),
    )
}

fn frozen(name: &str) -> Decoder {
    checkpoint(name)
        .load(WeightType::Auto, &device().autodiff())
        .unwrap()
}

pub fn trained(mut model: Decoder) -> Decoder {
    let mut optimizer = AdamWConfig::new().init();
    for _ in 0..3 {
        let grads = GradientsParams::from_grads(loss(&model).backward(), &model);
        model = optimizer.step(0.01, model, grads);
    }
    model
}

#[test]
fn adapters_are_swapped_detached_and_merged() {
    let (first_source, first_scores) = adapter("llama-lora");
    let (second_source, second_scores) = adapter("llama-rslora");
    let mut model = frozen("llama");
    assert!(model.load_lora(&first_source, &()).unwrap().is_none());
    assert_scores(&model, &first_scores, "loaded");
    let first = model.load_lora(&second_source, &()).unwrap().unwrap();
    assert_scores(&model, &second_scores, "replaced");
    let second = model.swap_lora(&first).unwrap().unwrap();
    assert_scores(&model, &first_scores, "swapped back");
    model.detach_lora().unwrap();
    assert_scores(&model, &expected_log_probs("llama"), "detached");

    model.swap_lora(&second).unwrap();
    model.merge_lora().unwrap();
    assert!(model.detach_lora().is_none());
    assert_eq!(model.num_params(), model.config().parameters());
    assert_scores(&model, &second_scores, "merged");
}

#[test]
fn training_changes_the_adapter_alone_and_it_is_saved_for_its_base() {
    for name in ["llama", "gemma3"] {
        let scratch = Scratch::new();
        let base = scratch.model(name);
        // Attaching freezes even a model that was loaded to be trained.
        let mut model = checkpoint(name)
            .load_trainable(&device().autodiff())
            .unwrap();
        model
            .attach_lora(&LoraConfig::default().with_rank(3), 1)
            .unwrap();
        assert_scores(&model, &expected_log_probs(name), "a new adapter");
        let mut model = trained(model);
        let scores = model.log_probs(&tokens()).unwrap();
        assert!(scores.iter().sum::<f32>() > expected_log_probs(name).iter().sum::<f32>() + 5.0);

        model.save_lora(scratch.path("adapter")).unwrap();
        leave_for_transformers(
            &format!("{name}-adapter"),
            &scratch.path("adapter"),
            &scores,
        );
        let options = LoadOptions::new(base).with_adapter(scratch.path("adapter"));
        assert_scores(load(&options).decoder(), &scores, "reloaded");
        model.detach_lora();
        assert_same_tensors(
            &weights(&model),
            &folder_tensors(&fixture("models").join(name)),
            0.0,
        );
    }
}

#[test]
fn an_adapter_takes_its_rope_with_it() {
    let scratch = Scratch::new();
    let mut plain = frozen("llama");
    let stretched = RopeOverride::default().with_scaling(ScalingKind::Yarn, 4.0);
    let mut model = plain.clone();
    model.override_rope(&stretched).unwrap();
    model.attach_lora(&LoraConfig::default(), 0).unwrap();
    let model = trained(model);
    model.save_lora(scratch.path("adapter")).unwrap();

    plain
        .load_lora(&Source::new(scratch.path("adapter")), &())
        .unwrap();
    assert_eq!(plain.config().max_length, 64);
    assert_scores(&plain, &model.log_probs(&tokens()).unwrap(), "on");
    plain.detach_lora();
    assert_scores(&plain, &expected_log_probs("llama"), "off");
}

#[test]
fn what_would_lose_or_misapply_training_is_refused() {
    let scratch = Scratch::new();
    let out = scratch.path("adapter");
    let config = LoraConfig::default();
    let mut model = frozen("llama");
    assert_refused(model.save_lora(&out), &["no adapter"]);
    assert_refused(model.merge_lora(), &["no adapter"]);
    assert_refused(
        model.attach_lora(&config.clone().with_targets(["query"]), 0),
        &["query", "q_proj"],
    );
    model.attach_lora(&config, 0).unwrap();
    assert_refused(model.attach_lora(&config, 0), &["detach_lora"]);
    assert_refused(model.clone().unfreeze().save_lora(&out), &["trainable too"]);
    assert!(!out.exists());

    let adapter = model.detach_lora().unwrap();
    assert_refused(frozen("qwen3").swap_lora(&adapter), &["another shape"]);
    let mut retrained = trained(model.unfreeze());
    assert_refused(retrained.swap_lora(&adapter), &["another base"]);
}

#[test]
fn an_adapter_is_not_saved_for_a_base_that_has_changed() {
    let scratch = Scratch::new();
    let out = scratch.path("adapter");
    let config = LoraConfig::default().with_targets(["q_proj"]);
    let save = |mut model: Decoder| {
        model.attach_lora(&config, 0).unwrap();
        model.save_lora(&out)
    };
    for path in ["embedding", "head", "blocks.0.attention.output", "key_norm"] {
        let partly = frozen("qwen3").unfreeze_group(ParamGroup::from_predicate(path));
        assert_refused(
            save(trained(partly)),
            &["since it was loaded", "Pretrained::save"],
        );
    }
    let mut merged = frozen("qwen3");
    merged.attach_lora(&config, 0).unwrap();
    merged.merge_lora().unwrap();
    assert_refused(save(merged), &["since it was loaded"]);
    // This token takes a spare row, so the vocabulary does not grow.
    let mut model = load(&LoadOptions::new(scratch.model("chat")));
    model.add_tokens(&["<new>"]).unwrap();
    assert_eq!(model.decoder().config().vocab_size, 290);
    assert_refused(save(model.into_decoder()), &["since it was loaded"]);
    assert!(!out.exists());

    // Widening changes no value.
    let rounded = checkpoint("qwen3").load(rounded_type(), &device()).unwrap();
    save(rounded.unfreeze()).unwrap();
    frozen("qwen3").load_lora(&Source::new(&out), &()).unwrap();
}

#[test]
fn an_adapter_for_a_model_of_ones_own_names_no_base() {
    let scratch = Scratch::new();
    let out = scratch.path("adapter");
    let mut model = trained(
        checkpoint("llama")
            .config()
            .init(0, &device().autodiff())
            .unwrap(),
    );
    let mut base = model.clone();
    model.attach_lora(&LoraConfig::default(), 0).unwrap();
    model.save_lora(&out).unwrap();
    base.load_lora(&Source::new(&out), &()).unwrap();
    assert_refused(
        frozen("llama").load_lora(&Source::new(&out), &()),
        &["another base"],
    );
    let options = LoadOptions::default().with_adapter(&out);
    assert_refused(options.inspect(&()), &["does not name its base"]);
}

#[test]
fn a_cache_serves_only_the_weights_that_filled_it() {
    let next = |model: &Decoder, cache: &DecoderCache| {
        let logits = model.last_logits(&[[7]], &Default::default(), Some(&mut cache.clone()));
        logits.map(values)
    };
    let filled_by = |model: &Decoder| {
        let mut cache = DecoderCache::default();
        let logits = model.last_logits(&[[5, 17]], &Default::default(), Some(&mut cache));
        logits.map(|_| cache).unwrap()
    };
    let mut model = frozen("llama");
    let of_base = filled_by(&model);
    let expected = next(&model.valid(), &of_base).unwrap();
    model.load_lora(&adapter("llama-lora").0, &()).unwrap();
    let of_first = filled_by(&model);
    let first = model.load_lora(&adapter("llama-rslora").0, &()).unwrap();
    for cache in [&of_base, &of_first] {
        assert_refused(next(&model, cache), &["adapter", "truncate(0)"]);
    }

    model.swap_lora(&first.unwrap()).unwrap();
    next(&model, &of_first).unwrap();
    assert_refused(next(&trained(model.clone()), &of_first), &["weights"]);
    let mut merged = model.clone();
    merged.merge_lora().unwrap();
    assert_refused(next(&merged, &of_base), &["weights"]);
    model.detach_lora();
    assert_eq!(next(&model, &of_base).unwrap(), expected);

    let stretched = RopeOverride::default().with_scaling(ScalingKind::Linear, 2.0);
    model.override_rope(&stretched).unwrap();
    let mut cache = of_base;
    assert_refused(next(&model, &cache), &["RoPE"]);
    cache.truncate(0);
    next(&model, &cache).unwrap();
}

#[test]
fn a_saved_optimizer_goes_on_with_a_saved_adapter_or_model() {
    for whole in [false, true] {
        let scratch = Scratch::new();
        let [base, saved] = [scratch.model("llama"), scratch.path("saved")];
        let start = load(&LoadOptions::new(&base));
        let mut model = start.decoder().clone().train();
        if whole {
            model = model.unfreeze();
        } else {
            model.attach_lora(&LoraConfig::default(), 0).unwrap();
        }
        let grads = |model: &Decoder| GradientsParams::from_grads(loss(model).backward(), model);
        let mut optimizer = AdamWConfig::new().init();
        for _ in 0..2 {
            model = optimizer.step(0.01, model.clone(), grads(&model));
        }
        optimizer.save(scratch.path("optimizer.bpk")).unwrap();

        let resumed = if whole {
            let trained = start.with_decoder(model.clone()).unwrap();
            trained.save(&saved, None).unwrap();
            decoder(&saved, &device().autodiff()).unwrap().unfreeze()
        } else {
            model.save_lora(&saved).unwrap();
            let mut resumed = decoder(&base, &device().autodiff()).unwrap();
            resumed.load_lora(&Source::new(&saved), &()).unwrap();
            resumed
        };
        let mut loaded = AdamWConfig::new()
            .init()
            .load(scratch.path("optimizer.bpk"))
            .unwrap();
        let resumed = loaded.step(0.01, resumed.clone(), grads(&resumed));
        let unbroken = optimizer.step(0.01, model.clone(), grads(&model));
        assert_same_tensors(&weights(&resumed), &weights(&unbroken), 1e-6);
    }
}
