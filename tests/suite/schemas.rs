//! Answers that must fit a JSON schema.

use rotary_lm::{
    Completion, Engine, EngineConfig, FinishReason, Pretrained, Request, SchemaCompiler,
};
use serde_json::{Value, json};

use crate::engine::{greedy, prompt, roomy};
use crate::support::*;

#[test]
fn sampled_answers_fit_a_schema_with_either_kind_of_tokenizer() {
    let schema = json!({
        "type": "object",
        "properties": {
            "port": {"type": "string", "minLength": 1, "maxLength": 4},
            "tide": {"$ref": "#/$defs/tide"},
            "knots": {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 40}, "maxItems": 2},
        },
        "$defs": {"tide": {"enum": ["high", "très bas"]}},
        "required": ["port", "tide", "knots"],
        "additionalProperties": false,
    });
    for tokenizer in ["byte-level", "byte-fallback"] {
        let scratch = Scratch::new();
        let options = roomy(&scratch);
        copy_folder(
            &fixture("tokenizers").join(tokenizer),
            &scratch.path("chat"),
        );
        let model = load(&options);
        let schema = SchemaCompiler::new(&model)
            .unwrap()
            .compile(&schema)
            .unwrap();
        let request = |seed| {
            let config = greedy(500).with_temperature(1.0).with_seed(seed);
            Request::new(prompt(1, 4), config).with_schema(&schema)
        };
        let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
        for answer in engine
            .complete((0..8).map(request).collect(), &mut |_, _| {}, &())
            .unwrap()
        {
            let value: Value = answer.text.parse().unwrap();
            let knots = list::<i32>(&value["knots"]);
            assert_eq!(answer.finish_reason, FinishReason::Stop);
            assert_eq!(value.as_object().unwrap().len(), 3);
            assert!(
                (1..=4).contains(&text(&value["port"]).chars().count()),
                "{value}"
            );
            assert!(["high", "très bas"].contains(&text(&value["tide"])));
            assert!(knots.len() <= 2 && knots.iter().all(|speed| (-3..=40).contains(speed)));
        }
    }
}

/// The values of several random answers under `schema`.
fn sampled_values(model: &Pretrained, schema: &Value, favoured: &str) -> Vec<Value> {
    let compiled = SchemaCompiler::new(model).unwrap().compile(schema).unwrap();
    let favoured = Vec::from_iter(
        favoured
            .split(' ')
            .map(|own| *model.tokenizer().encode(own).unwrap().last().unwrap()),
    );
    let request = |seed| {
        let favoured = favoured.clone();
        let favour = move |_: &[u32], logits: &mut [f32]| {
            favoured.iter().for_each(|&id| logits[id as usize] += 12.0);
            Ok(())
        };
        let config = greedy(200).with_temperature(1.0).with_seed(seed);
        Request::new(prompt(1, 4), config)
            .with_hook(favour)
            .with_schema(&compiled)
    };
    let mut engine = Engine::new(model, EngineConfig::new()).unwrap();
    let answers = engine.complete((0..4).map(request).collect(), &mut |_, _| {}, &());
    let parse = |answer: Completion| answer.text.parse().expect(&answer.text);
    answers.unwrap().into_iter().map(parse).collect()
}

#[test]
fn what_pydantic_and_zod_write_is_enforced() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let case = |tone: &str| json!({"type": "object", "properties": {"tone": {"const": tone}}, "required": ["tone"], "additionalProperties": false});
    let map = |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"const": 1}, "minProperties": 1, "maxProperties": 1});
    type Check = fn(&Value) -> bool;
    let cases: [(Value, Check); 7] = [
        (
            json!({
                "oneOf": [{"$ref": "#/$defs/F"}, {"$ref": "#/$defs/C"}], "$defs": {"F": case("formal"), "C": case("casual")},
                "discriminator": {"propertyName": "tone", "mapping": {"formal": "#/$defs/F", "casual": "#/$defs/C"}},
            }),
            |value| ["formal", "casual"].contains(&text(&value["tone"])),
        ),
        (map(json!({"type": "string"})), |value| {
            value.as_object().unwrap().values().eq([1].iter())
        }),
        (map(json!({"enum": ["ebb", "flow"]})), |value| {
            *value == json!({"ebb": 1}) || *value == json!({"flow": 1})
        }),
        (
            map(json!({"type": "string", "pattern": "^Z{2}$"})),
            |value| *value == json!({"ZZ": 1}),
        ),
        (
            json!({"type": "string", "format": "starts_with", "pattern": "^sea.*"}),
            |value| text(value).starts_with("sea"),
        ),
        (json!({"type": "string", "format": "uuid4"}), |value| {
            text(value).len() == 36 && text(value)[13..].starts_with("-4")
        }),
        (
            json!({"anyOf": [{"not": {}}, {"type": "null"}]}),
            Value::is_null,
        ),
    ];
    for (schema, fits) in cases {
        for value in sampled_values(&model, &schema, "\"") {
            assert!(fits(&value), "{value} under {schema}");
        }
    }
}

#[test]
fn a_set_repeats_no_item_and_ends_when_it_has_them_all() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let pair = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false});
    // The model would write a comma for ever, and the same item after each.
    for (items, count) in [
        (json!({"type": "string", "maxLength": 1}), 5),
        (json!({"enum": ["ebb", "ebbs", "eddy"]}), 3),
        (json!({"type": "integer", "minimum": 9, "maximum": 11}), 3),
        (pair, 2),
    ] {
        let list = json!({"type": "array", "items": items, "minItems": 1, "maxItems": 5});
        let schema = json!({
            "type": "object", "required": ["set", "list"], "additionalProperties": false,
            "properties": {"set": {"$ref": "#/$defs/set"}, "list": {"const": [1, 1]}},
            "$defs": {"set": {"allOf": [list], "uniqueItems": true}},
        });
        for value in sampled_values(&model, &schema, ", \"") {
            let items = value["set"].as_array().unwrap();
            let distinct = std::collections::HashSet::<&Value>::from_iter(items);
            assert_eq!((items.len(), distinct.len()), (count, count), "{value}");
        }
    }
}

#[test]
fn an_added_token_counts_as_the_text_that_it_decodes_to() {
    let scratch = Scratch::new();
    let options = roomy(&scratch);
    copy_folder(&fixture("tokenizers/byte-fallback"), &scratch.path("chat"));
    let spaces = json!({"275": {"content": "▁▁", "special": false, "normalized": false}});
    edit_json(
        &scratch.path("chat/tokenizer_config.json"),
        &json!({"added_tokens_decoder": spaces}),
    );
    let model = load(&options);
    for value in sampled_values(
        &model,
        &json!({"type": "string", "pattern": "^[^ ]{2,6}$"}),
        "▁▁",
    ) {
        assert!(!text(&value).contains(' '), "{value}");
    }
    let blank = json!({"type": "string", "pattern": "^ {2}$"});
    assert_eq!(sampled_values(&model, &blank, "▁▁")[0], "  ");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused() {
    let scratch = Scratch::new();
    let compiler = SchemaCompiler::new(&load(&roomy(&scratch))).unwrap();
    for (schema, word) in [
        (
            json!({"contains": {"const": 1}, "x-guidance": {"lenient": true}}),
            "contains",
        ),
        (json!({"type": "string", "format": "regex"}), "regex"),
        (json!({"type": "string", "format": "datetime"}), "date-time"),
        (
            json!({"propertyNames": {"pattern": "a", "maxLength": 3}}),
            "propertyNames",
        ),
        (
            json!({"$ref": "#/parts/a", "parts": {"a": {"maxLenght": 3}}}),
            "maxLength",
        ),
        (
            json!({"$ref": "#a", "$defs": {"a": {"$anchor": "a", "uniqueItems": true}}}),
            "uniqueItems",
        ),
        (
            json!({"type": "integer", "minimum": 3, "maximum": 2}),
            "cannot be enforced",
        ),
        (
            json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
            "oneOf",
        ),
        (json!({"$ref": "file:///schema.json"}), "cannot be enforced"),
        (json!({"name": "Ada", "age": 36}), "not a JSON schema"),
        (json!([1]), "JSON object"),
        (json!({"not": {"type": "null"}}), "not"),
        (json!({"items": {"maxLenght": 3}}), "maxLength"),
        (json!({"pattern": "(?=a)"}), "look-around"),
        (
            json!({"enum": [9_007_199_254_740_993_u64]}),
            "make it a string",
        ),
        (
            json!({"type": "integer", "minimum": 1e19}),
            "make it a string",
        ),
        (
            json!({"type": "object", "minProperties": 2}),
            "minProperties",
        ),
        (chain(2600), "5000 objects"),
    ] {
        assert_refused(compiler.compile(&schema), &[word]);
    }
    for schema in [
        json!({"description": "anything"}),
        json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
        json!({"type": "array", "uniqueItems": false, "default": {"maxLenght": 1e300}}),
        json!({"properties": {"formats": {"type": "string"}, "enum": {"maximum": 3e38}}}),
        json!({"type": "string", "format": "path", "uniqueItems": true, "deprecated": true}),
        json!({"type": "object", "not": false, "if": {"required": ["a"]}, "dependentRequired": {}}),
        json!({"type": "object", "x-notes": {"formal": 1}, "unevaluatedProperties": true}),
        chain(2490),
    ] {
        compiler.compile(&schema).unwrap();
    }
}

/// Lists of lists, `depth` references deep.
fn chain(depth: usize) -> Value {
    let mut schema = json!({"$ref": "#/$defs/0"});
    for level in 0..depth {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        schema["$defs"][level.to_string()] = json!({"type": "array", "items": next});
    }
    schema["$defs"][depth.to_string()] = json!({"type": "null"});
    schema
}
