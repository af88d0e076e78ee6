//! Data with columns of its own, Parquet, and the format that a result remembers.

use std::fs;

use proptest::prelude::*;
use rotary_lm::{
    Chat, DataOptions, GenerateConfig, LoadOptions, Message, Record, RecordFormat, Role,
};
use serde_json::json;

use crate::program::Outcome;
use crate::support::*;

const SHEET: &str = "ID,Sea Name,Salt,Says\n1,north,3,\"a \"\"b\"\"\"\n2,é,,no\n";
const ANSWER: &str = r#"{"salt": {Salt}, "says": "{Says}"}"#;

fn read(
    scratch: &Scratch,
    name: &str,
    content: &str,
    format: &RecordFormat,
) -> rotary_lm::Result<Vec<Record>> {
    let options = DataOptions::default().with_format(format.clone());
    Record::read_all_with(scratch.write(name, content), &options)
}

#[test]
fn columns_and_formats_give_the_records_that_were_meant() {
    let scratch = Scratch::new();
    let format = RecordFormat::default()
        .with_prompt(r"{id}\n{SEA NAME}")
        .with_completion(ANSWER);
    let expected = [
        Record::pair("1\nnorth", r#"{"salt": 3, "says": "a \"b\""}"#),
        Record::pair("2\né", r#"{"salt": null, "says": "no"}"#),
    ];
    let lines = concat!(
        r#"{"ID": 1, "Sea Name": "north", "Salt": 3, "Says": "a \"b\""}"#,
        "\n",
        r#"{"ID": 2, "Sea Name": "é", "Salt": null, "Says": "no"}"#
    );
    let from_excel = format!("\u{FEFF}Text;;;\n{}", SHEET.replace(',', ";")).replace('\n', "\r\n");
    for (name, content) in [
        ("a.csv", SHEET),
        ("b.csv", &from_excel),
        ("a.jsonl", lines),
        ("a.data", lines),
    ] {
        assert_eq!(
            read(&scratch, name, content, &format).unwrap(),
            expected,
            "{name}"
        );
    }

    let named = |prompt: &str, completion: &str| {
        RecordFormat::default()
            .with_column("prompt", prompt)
            .with_column("completion", completion)
    };
    let nested = r#"{"pair": {"EN": "a", "fr": ["b"]}}"#;
    for (name, content, format) in [
        ("a.csv", "text,label\na,0\n", named("text", "label")),
        (
            "a.csv",
            "completion,prompt\na,0\n",
            named("completion", "prompt"),
        ),
        (
            "a.csv",
            "Question,Gold\na,0\n",
            RecordFormat::default().with_column("completion", "gold"),
        ),
        (
            "a.csv",
            "Title\n\"Sea\r\nName\",B\r\na,0\r\n",
            named("sea name", "b"),
        ),
        (
            "a.csv",
            "Mail,Answer\na,0\n",
            RecordFormat::default().with_column("prompt", "mail"),
        ),
        (
            "a.jsonl",
            &nested.replace('b', "0"),
            named("pair.en", "pair.fr.0"),
        ),
    ] {
        assert_eq!(
            read(&scratch, name, content, &format).unwrap(),
            [Record::pair("a", "0")],
            "{content}"
        );
    }
}

#[test]
fn an_object_is_text_and_a_gap_is_named() {
    let scratch = Scratch::new();
    let row = r#"{"q": "a", "trip": {"from": "Brest"}, "none": null, "list": []}"#;
    let with = |column: &str| {
        let format = RecordFormat::default().with_column("prompt", "q");
        read(
            &scratch,
            "a.jsonl",
            row,
            &format.with_column("completion", column),
        )
    };
    assert_eq!(
        with("trip").unwrap(),
        [Record::pair("a", r#"{"from":"Brest"}"#)]
    );
    assert_refused(with("none"), &["the completion is null"]);
    assert_refused(with("list.0"), &["\"list\" is []", "no \"list.0\""]);
}

#[test]
fn other_columns_are_unused_whatever_their_names() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write(
        "a.csv",
        "Q,A,Weight,Image,System,Context\nsay,yes,2.5,a.png,linux,x\n",
    );
    let line = "finetune -m chat --data a.csv --columns prompt=Q,completion=A --out out --dry-run";
    let outcome = scratch.run(line).ok();
    assert_says(
        &outcome.stderr,
        &[r#"not used: "weight", "image", "system", "context""#],
    );
    assert_says(&outcome.stdout, &["user\nsay<|end|>", "«yes<|end|>»"]);
}

#[test]
fn wrong_columns_are_refused_with_the_right_ones() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", SHEET);
    scratch.write("twice.csv", "a,b,A\n1,2,3\n");
    scratch.write("short.csv", "a,b\n1\n");
    scratch.write("a.txt", "the sea");
    for (flags, words) in [
        ("a.csv", &["\"sea name\"", "--columns"][..]),
        (
            "a.csv --columns prompt=id,completion=sayz",
            &["line 2", "no column \"sayz\"", "\"says\""],
        ),
        (
            "a.csv --columns prompt=id",
            &["completion=COLUMN", "\"says\""],
        ),
        ("a.csv --columns id=prompt", &["KEY=COLUMN"]),
        (
            "a.csv --columns prompt=id --prompt-format {id}",
            &["--columns and --prompt-format"],
        ),
        (
            "a.csv --prompt-format {{id}}",
            &["names no column", "--prompt-format"],
        ),
        (
            "twice.csv --columns prompt=a,completion=b",
            &["two columns"],
        ),
        (
            "short.csv --columns prompt=a,completion=b",
            &["1 cells under 2"],
        ),
        ("a.txt --system hello", &["plain text"]),
    ] {
        scratch
            .run(&format!("finetune -m chat --out out --data {flags}"))
            .refused(words);
    }
    assert!(!scratch.path("out").exists());
}

/// Trains `out` with a system turn and formats. Returns the prompt that the model gets for `north`.
fn train_with_formats(scratch: &Scratch, flags: &str) -> Vec<u32> {
    let base = load(&LoadOptions::new(scratch.model("chat")));
    scratch.write("a.csv", SHEET);
    scratch.write("train.csv", "Sea Name,Salt,Says\nsouth,4,yes\n");
    let line = format!(
        "finetune -m chat --data train.csv --valid a.csv --out out --steps 2 --system salty {flags}"
    );
    let mut command = scratch.command(&line);
    command.args([
        "--prompt-format",
        "Sea: {Sea Name}?",
        "--completion-format",
        ANSWER,
    ]);
    let outcome = Outcome::of(command.spawn().unwrap()).ok();
    assert_says(
        &outcome.stdout,
        &[
            "prompt    Sea: north?",
            "expected  {\"salt\": 3,",
            "before",
            "after",
        ],
    );
    assert_says(
        &outcome.stdout,
        &[" out --out misses.csv", "rotary export", "rotary serve"],
    );
    base.prompt("Sea: north?", Some("salty")).unwrap()
}

#[test]
fn every_result_remembers_its_format() {
    for (flags, result) in [("", "--adapter out"), ("--full", "-m out")] {
        let scratch = Scratch::new();
        let expected = train_with_formats(&scratch, flags);
        scratch.run(&format!("merge {result} --out merged")).ok();
        let export = scratch.run(&format!("export {result} --out a.gguf")).ok();
        assert_says(&export.stdout, &["-sys salty"]);
        let modelfile = fs::read_to_string(scratch.path("a.Modelfile")).unwrap();
        assert_says(&modelfile, &["SYSTEM \"\"\"salty\"\"\""]);

        for model in [result, "-m merged", "-m a.gguf"] {
            let answer = scratch
                .run(&format!("generate {model} -n 1 --json -p north"))
                .json();
            assert_eq!(list::<u32>(&answer["prompt_tokens"]), expected, "{model}");
        }
        scratch.write(
            "lines.txt",
            "north\r\n\r\nSea: north?\r\n{\"SEA NAME\": \"north\"}",
        );
        scratch.write("usual.jsonl", r#"{"prompt": "north"}"#);
        scratch.write("other.csv", "Water\nnorth\n");
        for (file, count) in [
            ("lines.txt", 3),
            ("usual.jsonl", 1),
            ("other.csv --columns prompt=water", 1),
            ("a.csv", 2),
        ] {
            let found = scratch
                .run(&format!("generate {result} -n 1 --json --prompts {file}"))
                .json();
            let results = found["results"].as_array().unwrap();
            assert_eq!(results.len(), count);
            for answer in results.iter().filter(|answer| answer["ID"] != "2") {
                assert_eq!(list::<u32>(&answer["prompt_tokens"]), expected, "{file}");
            }
        }
        let [forgot, base] = [&format!("{result} --forget-format"), "-m chat"].map(|model| {
            scratch
                .run(&format!("generate {model} -n 1 --json -p north"))
                .json()
        });
        assert_eq!(forgot["prompt_tokens"], base["prompt_tokens"]);
    }
}

#[test]
fn chats_scores_and_further_training_use_the_remembered_format() {
    let scratch = Scratch::new();
    let expected = train_with_formats(&scratch, "");
    let model = load(&LoadOptions::default().with_adapter(scratch.path("out")));
    let mut chat = Chat::new(&model, None).unwrap();
    let config = GenerateConfig::new().with_max_tokens(1);
    let answer = chat.send("north", &config, &mut |_| {}, &()).unwrap();
    assert_eq!(answer.prompt_tokens, expected);
    assert_eq!(chat.messages()[0], Message::new(Role::System, "salty"));

    let scores = scratch
        .run("perplexity --adapter out --data a.csv --json")
        .json();
    let last = *crate::training::metric(&scratch.path("out"), "valid_loss")
        .last()
        .unwrap();
    assert!((scores["loss"].as_f64().unwrap() as f32 - last).abs() < PARITY);

    scratch.write("better.csv", "Sea Name,chosen,rejected\nnorth,yes,no\n");
    let line =
        "finetune --adapter out --data better.csv --objective dpo --out next --dry-run --json";
    let tokens: Vec<u32> = list(&scratch.run(line).json()["examples"][1]["tokens"]);
    assert!(tokens.starts_with(&expected));
}

#[test]
fn remembered_columns_do_not_take_over_other_data() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", "text,label\nsea,salt\n");
    let line =
        "finetune -m chat --data a.csv --columns prompt=text,completion=label --out out --steps 1";
    scratch.run(line).ok();
    for (record, flags, expected) in [
        (
            json!({"instruction": "say", "output": "yes", "text": "say yes"}),
            "",
            "user\nsay<|end|>",
        ),
        (json!({"text": "the sea"}), "", "the sea"),
        (
            json!({"text": "say", "label": "a", "chosen": "yes", "rejected": "no"}),
            "--objective dpo",
            "«no<|end|>»",
        ),
    ] {
        scratch.write("b.jsonl", record.to_string());
        let line = format!("finetune --adapter out --data b.jsonl --out next --dry-run {flags}");
        assert_says(&scratch.run(&line).ok().stdout, &[expected]);
    }
}

#[test]
fn a_format_whose_columns_are_missing_is_never_dropped_in_silence() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", "Table,Question,SQL\na,b,c\n");
    let line =
        "finetune -m chat --data a.csv --prompt-format {Table}:{Question} --columns completion=SQL";
    scratch.run(&format!("{line} --out out --steps 1")).ok();
    scratch.write("typo.csv", "Tabel,Question,SQL\na,b,c\n");
    for line in [
        "evaluate -n 1 --data",
        "generate -n 1 --prompts",
        "finetune --out next --dry-run --data",
    ] {
        let outcome = scratch.run(&format!("{line} typo.csv --adapter out"));
        outcome.refused(&["line 2", "{Table}:{Question}", "--forget-format"]);
    }
    scratch
        .run("generate --adapter out -p b")
        .refused(&["{Table}:{Question}", "--forget-format"]);
    scratch.write("short.csv", "Table,Question\na,b\n");
    let outcome = scratch.run("evaluate --adapter out --data short.csv");
    outcome.refused(&["no column \"sql\""]);
}

#[test]
fn parquet_times_in_nanoseconds_are_times() {
    let format = RecordFormat::default()
        .with_prompt("{when}")
        .with_completion("{log.0.at}");
    let options = DataOptions::default().with_format(format);
    let found = Record::read_all_with(fixture("tables/nanoseconds.parquet"), &options);
    let expected = Record::pair("2024-05-06 07:08:00", "07:08:00");
    assert_eq!(found.unwrap(), [expected]);
}

#[test]
fn answers_keep_the_fields_of_their_records() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let record =
        r#"{"ID": 7, "prompt": "say", "price": 0.5, "seed": [1], "n": 123456789012345678901234}"#;
    scratch.write("a.jsonl", record);
    let line = "generate -m chat -n 1 --seed 3 --prompts a.jsonl";
    let answer = &scratch.run(&format!("{line} --json")).json()["results"][0];
    let expected = json!({
        "ID": 7, "prompt": "say", "price": 0.5, "seed": 3, "record_seed": [1], "n": "123456789012345678901234"
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&answer[key], value, "{key}");
    }
    assert!(
        scratch
            .run(line)
            .ok()
            .stdout
            .starts_with("{\"ID\":7,\"price\":0.5,")
    );
}

#[test]
fn a_blank_prompt_gets_an_empty_answer_in_its_place() {
    let scratch = Scratch::new();
    scratch.model("chat");
    for (name, content, flags) in [
        ("a.csv", "id,prompt\n1,say\n2,\n3,sea\n", ""),
        ("a.csv", "prompt\nsay\n\"\"\nsea\n", "--raw"),
        (
            "a.csv",
            "id,Q\n1,say\n2, \n3,sea\n",
            "--prompt-format Q:{Q} --system salty",
        ),
        (
            "a.jsonl",
            r#"{"prompt": "say"} {"prompt": null} {"prompt": "sea"}"#,
            "",
        ),
    ] {
        scratch.write(name, content);
        let found = scratch
            .run(&format!(
                "generate -m chat -n 1 --json --prompts {name} {flags}"
            ))
            .json();
        let results = found["results"].as_array().unwrap();
        let lengths = results
            .iter()
            .map(|answer| list::<u32>(&answer["tokens"]).len());
        assert_eq!(Vec::from_iter(lengths), [1, 0, 1], "{content}");
        assert_eq!(results[1]["text"], "");
        assert!(text(&results[2]["prompt"]).ends_with("sea"));
    }
}

#[test]
fn parquet_in_every_compression_reads_as_its_json_does() {
    let format = RecordFormat::default()
        .with_prompt("{ID} {Price} {Note}")
        .with_completion("[{Price}, {Note}]");
    for options in [
        DataOptions::default(),
        DataOptions::default().with_format(format),
    ] {
        let read =
            |name: &str| Record::read_all_with(fixture("tables").join(name), &options).unwrap();
        let expected = read("rows.jsonl");
        assert_eq!(expected.len(), 70);
        for codec in ["none", "snappy", "gzip", "zstd", "lz4", "brotli"] {
            assert_eq!(read(&format!("{codec}.parquet")), expected, "{codec}");
        }
    }
    let scratch = Scratch::new();
    let whole = fs::read(fixture("tables/snappy.parquet")).unwrap();
    let cut = scratch.write("cut.parquet", &whole[..whole.len() / 2]);
    assert_refused(
        Record::read_all(cut),
        &["cut.parquet", "cannot be read as Parquet"],
    );

    scratch.write("set/data/train-00000-of-00001.parquet", &whole);
    scratch.write("set/data/test-00000-of-00001.parquet", "not read");
    scratch.write("set/README.md", "not read");
    assert_eq!(Record::read_all(scratch.path("set")).unwrap().len(), 70);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_damaged_parquet_file_is_read_or_refused_by_name(at in any::<prop::sample::Index>(), byte: u8) {
        let mut bytes = fs::read(fixture("tables/none.parquet")).unwrap();
        *at.get_mut(&mut bytes) = byte;
        let scratch = Scratch::new();
        if let Err(error) = Record::read_all(scratch.write("a.parquet", bytes)) {
            prop_assert!(error.to_string().contains("a.parquet"), "{error}");
        }
    }
}
