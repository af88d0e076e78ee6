//! From Parquet's types to the values that the same data has in JSON.

use std::ptr;

use half::f16;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::{DataType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::reader::FileReader;
use parquet::record::Field;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use crate::data::read::padding::as_integer;
use crate::data::records::turns::ARGUMENTS;
use crate::json;

const SECOND: i64 = 1_000_000_000;
const DAY: i64 = 86_400 * SECOND;

pub(super) struct Converter {
    /// The columns that their writer gave a wider type than their values have. pandas makes floats
    /// of integers that have a null, Arrow does so where another row's tool call has a fraction, and it
    /// reads a date in JSON as a time at midnight.
    widened: Vec<TypePtr>,
}

impl Converter {
    pub(super) fn new(file: &impl FileReader) -> Result<Self> {
        let mut widened = Vec::new();
        let columns = file.metadata().file_metadata().schema_descr().columns();
        for (index, column) in columns.iter().enumerate() {
            let is_widened = match (column.physical_type(), column.logical_type_ref()) {
                (Physical::DOUBLE, _) => {
                    let nulls =
                        nulls_if_all::<DoubleType>(file, index, |&own| as_integer(own).is_some())?;
                    match column.path().parts() {
                        [_] => nulls.is_some_and(|nulls| nulls > 0),
                        path => {
                            nulls.is_none() && path.iter().any(|name| ARGUMENTS.contains(&&**name))
                        }
                    }
                }
                (Physical::INT64, Some(LogicalType::Timestamp(own)))
                    if !own.is_adjusted_to_u_t_c =>
                {
                    let day = DAY / nanoseconds_in(&own.unit);
                    nulls_if_all::<Int64Type>(file, index, |time| time % day == 0)?.is_some()
                }
                _ => false,
            };
            if is_widened {
                widened.push(column.self_type_ptr());
            }
        }
        Ok(Self { widened })
    }

    /// The value of one column of a row. `kind` is the column's part of the schema.
    pub(super) fn cell(&self, field: &Field, kind: &Type) -> Value {
        match field {
            // As in JSON, a row's own number keeps the digits of `19.90`.
            Field::Decimal(number) if number.scale() > 0 => field.to_json_value(),
            _ => self.value(field, kind, ' '),
        }
    }

    /// `separator` stands between a date and its time: a space as in a sheet, or `T` as in JSON.
    fn value(&self, field: &Field, kind: &Type, separator: char) -> Value {
        let logical = kind.get_basic_info().logical_type_ref();
        let is_widened = self.widened.iter().any(|own| ptr::eq(&**own, kind));
        let timestamp = |count: i64, unit: i64| {
            let days = count.div_euclid(DAY / unit);
            let date = text(&Field::Date(
                days.clamp(i32::MIN.into(), i32::MAX.into()) as i32
            ));
            let time = time_of_day(count.rem_euclid(DAY / unit) * unit);
            Value::from(match logical {
                _ if is_widened => date,
                Some(LogicalType::Timestamp(own)) if own.is_adjusted_to_u_t_c => {
                    format!("{date}{separator}{time}+00:00")
                }
                _ => format!("{date}{separator}{time}"),
            })
        };
        match (field, logical) {
            (Field::Str(text), _) if holds_json(kind) => {
                json::parse(text).unwrap_or_else(|_| text.as_str().into())
            }
            (Field::Bytes(bytes), Some(LogicalType::Uuid)) => uuid(bytes.data()).into(),
            // Some writers do not mark their texts as such.
            (Field::Bytes(bytes), _) => bytes
                .as_utf8()
                .map_or_else(|_| field.to_json_value(), Value::from),

            (Field::Decimal(_), _) => {
                json::parse(text(field).trim_end_matches('.')).unwrap_or_default()
            }
            (Field::Double(number), _) if is_widened => {
                as_integer(*number).unwrap_or(float(*number))
            }
            (Field::Double(number), _) => float(*number),
            // Merely widened to f64, 0.1 would get more digits.
            (Field::Float(number), _) => float(number.to_string().parse().unwrap_or(f64::NAN)),
            (Field::Float16(number), _) => float(fewest_digits(*number)),

            (Field::TimestampMillis(count), _) => timestamp(*count, 1_000_000),
            (Field::TimestampMicros(count), _) => timestamp(*count, 1000),
            (Field::Long(count), Some(LogicalType::Timestamp(own))) => {
                timestamp(*count, nanoseconds_in(&own.unit))
            }
            (Field::TimeMillis(count), _) => time_of_day(i64::from(*count) * 1_000_000).into(),
            (Field::TimeMicros(count), _) => time_of_day(count.saturating_mul(1000)).into(),
            (Field::Long(count), Some(LogicalType::Time(own))) => {
                time_of_day(count.saturating_mul(nanoseconds_in(&own.unit))).into()
            }

            (Field::Group(group), _) => {
                let members = group.get_column_iter().zip(kind.get_fields());
                members
                    .map(|((name, field), kind)| (name.clone(), self.value(field, kind, 'T')))
                    .collect()
            }
            (Field::ListInternal(list), _) => {
                let items = list.elements().iter();
                items
                    .map(|item| self.value(item, item_type(kind), 'T'))
                    .collect()
            }
            (Field::MapInternal(map), _) => {
                let kinds = kind.get_fields()[0].get_fields();
                let entry = |(key, value): &(Field, Field)| {
                    let name = match self.value(key, &kinds[0], 'T') {
                        Value::String(name) => name,
                        other => json::to_string(&other),
                    };
                    (name, self.value(value, &kinds[1], 'T'))
                };
                map.entries().iter().map(entry).collect()
            }
            _ => field.to_json_value(),
        }
    }
}

/// Whether `kind`, or any type inside it, is JSON in a string.
pub(super) fn holds_json(kind: &Type) -> bool {
    match kind {
        Type::GroupType { fields, .. } => fields.iter().any(|field| holds_json(field)),
        _ => kind.get_basic_info().converted_type() == ConvertedType::JSON,
    }
}

/// A list is a group around a repeated group around its item. Old writers leave out either group.
fn item_type(list: &Type) -> &Type {
    use ConvertedType::{LIST, MAP, MAP_KEY_VALUE};
    if ![LIST, MAP, MAP_KEY_VALUE].contains(&list.get_basic_info().converted_type()) {
        return list;
    }
    let repeated = &list.get_fields()[0];
    let is_named_as_item = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    match &**repeated {
        Type::GroupType { fields, .. } if fields.len() == 1 && !is_named_as_item => &fields[0],
        item => item,
    }
}

/// How many nulls a column has, if all its other values pass `test`.
fn nulls_if_all<T: DataType>(
    file: &impl FileReader,
    column: usize,
    test: impl Fn(&T::T) -> bool,
) -> Result<Option<usize>> {
    let mut nulls = 0;
    for group in 0..file.num_row_groups() {
        let reader = file.get_row_group(group)?.get_column_reader(column)?;
        let mut reader = get_typed_column_reader::<T>(reader);
        loop {
            let (mut definitions, mut repetitions, mut values) = Default::default();
            let (rows, count, levels) = reader.read_records(
                1024,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut values,
            )?;
            if !values.iter().all(&test) {
                return Ok(None);
            }
            if rows == 0 {
                break;
            }
            nulls += levels.saturating_sub(count);
        }
    }
    Ok(Some(nulls))
}

fn nanoseconds_in(unit: &TimeUnit) -> i64 {
    match unit {
        TimeUnit::MILLIS => 1_000_000,
        TimeUnit::MICROS => 1000,
        TimeUnit::NANOS => 1,
    }
}

/// As Python writes it, with a fraction of a second only where there is one.
fn time_of_day(nanoseconds: i64) -> String {
    let seconds = nanoseconds / SECOND;
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let time = format!("{hour:02}:{minute:02}:{second:02}");
    match nanoseconds % SECOND {
        0 => time,
        fraction if fraction % 1000 == 0 => format!("{time}.{:06}", fraction / 1000),
        fraction => format!("{time}.{fraction:09}"),
    }
}

/// The crate's own spelling of a date or a decimal.
fn text(field: &Field) -> String {
    serde_json::from_value(field.to_json_value()).unwrap_or_default()
}

/// NaN marks a missing value in pandas, and becomes null. JSON has no infinity, so that is a text.
fn float(number: f64) -> Value {
    if number.is_infinite() {
        number.to_string().into()
    } else {
        number.into()
    }
}

/// The shortest decimal that rounds to `number`.
fn fewest_digits(number: f16) -> f64 {
    let exact = number.to_f64();
    let mut rounded = (0..5).filter_map(|digits| format!("{exact:.digits$e}").parse().ok());
    rounded
        .find(|&short| f16::from_f64(short) == number)
        .unwrap_or(exact)
}

fn uuid(bytes: &[u8]) -> String {
    let mut text = String::new();
    for (index, byte) in bytes.iter().enumerate() {
        let dash = if [4, 6, 8, 10].contains(&index) {
            "-"
        } else {
            ""
        };
        text += &format!("{dash}{byte:02x}");
    }
    text
}
