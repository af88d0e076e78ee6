//! Parquet's values as runs of format version 2 read them. Nothing here may change.

use parquet::basic::{LogicalType, TimeUnit};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

pub(super) fn cell(field: &Field, schema: &Type, name: &str) -> Value {
    value_of(field, member(schema, name))
}

/// As the crate converts a field, but for three types. `kind` is its part of the schema.
fn value_of(field: &Field, kind: &Type) -> Value {
    match field {
        // The crate takes a time in nanoseconds, which pandas writes, for a plain number.
        Field::Long(number) => {
            let leaf = wrapped(kind).last().unwrap_or(kind);
            let micros = number.div_euclid(1000);
            match leaf.get_basic_info().logical_type_ref() {
                Some(LogicalType::Timestamp(own)) if own.unit == TimeUnit::NANOS => {
                    Field::TimestampMicros(micros).to_json_value()
                }
                Some(LogicalType::Time(own)) if own.unit == TimeUnit::NANOS => {
                    Field::TimeMicros(micros).to_json_value()
                }
                _ => field.to_json_value(),
            }
        }
        // Widened to f64, 0.1 would get more digits.
        Field::Float(number) => format!("{number:?}").parse().unwrap_or_default(),
        // Some writers do not mark their texts as such.
        Field::Bytes(bytes) => match bytes.as_utf8() {
            Ok(text) => text.into(),
            Err(_) => field.to_json_value(),
        },
        Field::ListInternal(list) => {
            let items = list.elements().iter();
            items.map(|item| value_of(item, kind)).collect()
        }
        Field::Group(group) => {
            let members = group.get_column_iter();
            members
                .map(|(name, field)| (name.clone(), value_of(field, member(kind, name))))
                .collect()
        }
        other => other.to_json_value(),
    }
}

/// `kind`, and each type that it alone holds, as a list holds its element.
fn wrapped(kind: &Type) -> impl Iterator<Item = &Type> {
    std::iter::successors(Some(kind), |kind| match kind {
        Type::GroupType { fields, .. } if fields.len() == 1 => Some(&*fields[0]),
        _ => None,
    })
}

/// The type of a group's member, where the group may be a list's element.
fn member<'a>(kind: &'a Type, name: &str) -> &'a Type {
    let groups = wrapped(kind).filter(|kind| kind.is_group());
    let mut members = groups.flat_map(Type::get_fields);
    let found = members.find(|member| member.name() == name);
    found.map_or(kind, |member| member)
}
