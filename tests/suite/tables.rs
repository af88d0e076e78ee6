//! A table gives the records that its JSON Lines would, whoever wrote it and however it is packed.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use flate2::write::GzEncoder;
use parquet::basic::{Repetition, Type as Physical};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use rotary_lm::{DataOptions, Record, RecordFormat};
use serde_json::json;

use crate::support::*;

fn with_format(format: RecordFormat) -> DataOptions {
    DataOptions::default().with_format(format)
}

#[test]
fn what_datasets_and_pandas_export_reads_as_its_json_lines() {
    for (name, columns) in [
        ("calls", &["messages"][..]),
        ("chats", &["messages"]),
        ("preferences", &["prompt", "chosen", "rejected"]),
    ] {
        let expected = Record::read_all(fixture(&format!("exports/{name}.jsonl"))).unwrap();
        let mut format = RecordFormat::default();
        for &column in columns {
            format = format.with_column(column, column);
        }
        for export in [
            "loaded.parquet",
            "loaded.csv",
            "listed.parquet",
            "listed.csv",
            "listed.json",
            "pandas.parquet",
            "pandas.csv",
        ] {
            let mut path = fixture(&format!("exports/{name}-{export}"));
            // pandas numbers the rows, in a column that a record would list as unused.
            let scratch = Scratch::new();
            if export == "pandas.csv" {
                let table = fs::read_to_string(path).unwrap();
                let lines = table.lines().map(|line| line.split_once(',').unwrap().1);
                path = scratch.write("a.csv", Vec::from_iter(lines).join("\n"));
            }
            assert_eq!(
                Record::read_all(&path).unwrap(),
                expected,
                "{name}-{export}"
            );
            let named = Record::read_all_with(&path, &with_format(format.clone()));
            assert_eq!(named.unwrap(), expected, "{name}-{export}");
        }
    }
}

#[test]
fn parquet_values_are_written_as_python_writes_them() {
    for (column, expected) in [
        ("count", "-12"),
        ("price", "19.90"),
        ("card", "[89014103211118510720]"),
        ("gapped", "12"),
        ("whole", "12.0"),
        ("half", "0.1"),
        ("day", r#""2024-05-06""#),
        ("midnight", r#""2024-05-06""#),
        ("utc", r#""2024-05-06 07:08:09.120000+00:00""#),
        ("rates", r#"{"7":0.1}"#),
        ("key", r#""00000000-0000-0000-0000-000000000abc""#),
        ("order", r#"{"item":"cod","size":null}"#),
        ("raw", r#"{"a":[1,null]}"#),
    ] {
        let options = with_format(RecordFormat::default().with_prompt(format!("[{{{column}}}]")));
        let scratch = Scratch::new();
        let model = load(&rotary_lm::LoadOptions::new(scratch.model("chat")));
        let prompts = model.read_prompts(&fixture("exports/types.parquet"), true, &options, &());
        assert_eq!(prompts.unwrap()[0].text, format!("[{expected}]"));
    }
}

#[test]
fn nulls_in_json_and_texts_that_look_like_python_stay() {
    let scratch = Scratch::new();
    let call = json!({"name": "f", "arguments": {"note": null, "days": 2.0}});
    let record = json!({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]});
    let found = Record::read_all(scratch.write("a.jsonl", record.to_string()));
    assert_eq!(found.unwrap(), [Record::from_json(record).unwrap()]);

    let named = RecordFormat::default()
        .with_column("prompt", "q")
        .with_column("completion", "a");
    let read = |content: &str| {
        Record::read_all_with(scratch.write("a.csv", content), &with_format(named.clone()))
    };
    for cell in ["{'n': None}", "['a' 'b']", "[1 2 3]"] {
        let found = read(&format!("q,a\nq,{cell}\n"));
        assert_eq!(found.unwrap(), [Record::pair("q", cell)]);
    }
    let as_json = RecordFormat::default()
        .with_prompt("{a.n}")
        .with_completion("[{b}]");
    let path = scratch.write("a.csv", "a,b\n{'n': 'q'},{'n': None}\n");
    let found = Record::read_all_with(path, &with_format(as_json));
    assert_eq!(found.unwrap(), [Record::pair("q", r#"[{"n":null}]"#)]);
    let history = r#""[['""a""', '{""b"": 1}']]""#;
    let found = Record::read_all(
        scratch.write("a.csv", format!("prompt,completion,history\nq,a,{history}")),
    );
    let record = json!({"prompt": "q", "completion": "a", "history": [["\"a\"", "{\"b\": 1}"]]});
    assert_eq!(found.unwrap(), [Record::from_json(record).unwrap()]);
    let usual = Record::read_all(scratch.write("a.csv", "prompt,completion\nq,['a']\n"));
    assert_eq!(usual.unwrap(), [Record::pair("q", "['a']")]);
    assert_refused(
        read("q,a\nq,\"[{'role': 'assistant', 'content': 'a'} ... ]\"\n"),
        &["line 2", "as Python prints them"],
    );
}

#[test]
fn a_wrong_checksum_and_too_deep_a_schema_are_refused() {
    let scratch = Scratch::new();
    let mut bytes = fs::read(fixture("exports/checked.parquet")).unwrap();
    let found = Record::read_all(scratch.write("a.parquet", &bytes));
    assert_eq!(found.unwrap(), [Record::text("the sea is salty")]);
    let at = bytes.windows(5).position(|own| own == b"salty").unwrap();
    bytes[at] = b'm';
    assert_refused(
        Record::read_all(scratch.write("a.parquet", bytes)),
        &["checksum"],
    );

    let nested = |depth: usize| {
        let leaf = Type::primitive_type_builder("a", Physical::INT32);
        let mut kind = Arc::new(leaf.build().unwrap());
        for _ in 0..=depth {
            let group = Type::group_type_builder("a").with_repetition(Repetition::OPTIONAL);
            kind = Arc::new(group.with_fields(vec![kind]).build().unwrap());
        }
        let file = File::create(scratch.path("deep.parquet")).unwrap();
        SerializedFileWriter::new(file, kind, Default::default())
            .unwrap()
            .close()
            .unwrap();
        Record::read_all(scratch.path("deep.parquet"))
    };
    assert_eq!(nested(100).unwrap(), []);
    assert_refused(nested(101), &["more than 100 deep"]);
}

#[test]
fn gzip_and_zstd_files_are_read_whole_or_refused() {
    let gzip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let zstd = |text: &str| zstd::encode_all(text.as_bytes(), 0).unwrap();
    let line = "{\"prompt\": \"a,b\", \"completion\": \"c\"}\n";
    let pairs = vec![Record::pair("a,b", "c"); 2];
    for (name, parts, expected) in [
        ("train.jsonl", [line, line], &pairs[..]),
        (
            "train.tsv",
            ["prompt\tcompletion\na,b\tc\n", "a,b\tc\n"],
            &pairs,
        ),
        ("train.txt", ["the ", "sea"], &[Record::text("the sea")]),
    ] {
        // Files that were packed one by one and then joined are one file.
        for (ending, bytes) in [
            ("gz", parts.map(gzip).concat()),
            ("zst", parts.map(zstd).concat()),
        ] {
            let scratch = Scratch::new();
            scratch.write(&format!("set/{name}.{ending}"), &bytes);
            scratch.write(&format!("set/test.jsonl.{ending}"), "not read");
            assert_eq!(Record::read_all(scratch.path("set")).unwrap(), expected);
            let cut = scratch.write(&format!("{name}.{ending}"), &bytes[..bytes.len() - 3]);
            assert_refused(Record::read_all(cut), &[name]);
        }
    }
}
