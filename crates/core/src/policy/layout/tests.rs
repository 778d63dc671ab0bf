use std::io::Write;

use thrift::protocol::{TCompactOutputProtocol, TFieldIdentifier, TListIdentifier, TOutputProtocol, TType};

use super::*;
use crate::KIB;

const GROUPS: u64 = 30;
const COLUMNS: u64 = 10;
const CHUNK: u64 = 600 * KIB + 7;

/// One end of a file, and the file's size.
type Sample = (End, Vec<u8>, u64);

fn chunk(group: u64, column: u64) -> Range<u64> {
    let start = 4 + (group * COLUMNS + column) * CHUNK;
    start..start + CHUNK
}

fn parquet() -> Sample {
    parquet_with(CHUNK)
}

fn parquet_with(length: u64) -> Sample {
    type Output<'a> = TCompactOutputProtocol<&'a mut Vec<u8>>;
    fn write_struct(out: &mut Output, fields: &[(i16, TType)], mut write: impl FnMut(&mut Output, i16)) {
        out.write_struct_begin(&thrift::protocol::TStructIdentifier::new("")).unwrap();
        for (id, kind) in fields {
            out.write_field_begin(&TFieldIdentifier::new("", *kind, *id)).unwrap();
            write(out, *id);
        }
        out.write_field_stop().unwrap();
        out.write_struct_end().unwrap();
    }
    fn write_list(out: &mut Output, field: i16, count: u64, mut write: impl FnMut(&mut Output, u64)) {
        write_struct(out, &[(field, TType::List)], |out, _| {
            out.write_list_begin(&TListIdentifier::new(TType::Struct, count as i32)).unwrap();
            (0..count).for_each(|at| write(out, at));
        });
    }
    let mut tail = Vec::new();
    write_list(&mut Output::new(&mut tail), 4, GROUPS, |out, group| {
        write_list(out, 1, COLUMNS, |out, column| {
            let start = 4 + (group * COLUMNS + column) * length;
            // Odd columns begin with a dictionary.
            let value = |id| match (id, column % 2) {
                (7, _) => length,
                (9, 0) | (11, 1) => start,
                (9, _) => start + 100,
                _ => 0,
            };
            write_struct(out, &[(3, TType::Struct)], |out, _| {
                let fields = [6, 7, 9, 11].map(|id| (id, TType::I64));
                write_struct(out, &fields, |out, id| out.write_i64(value(id) as i64).unwrap());
            });
        });
    });
    tail.extend((tail.len() as u32).to_le_bytes());
    tail.extend(b"PAR1");
    let size = 4 + GROUPS * COLUMNS * length + tail.len() as u64;
    (End::Tail, tail, size)
}

fn zip(names: &[&str]) -> Sample {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for name in names {
        let (mut entry, config) = archive.new_file(*name).start().unwrap();
        let mut member = config.wrap(&mut entry);
        member.write_all(&[7; 10_000]).unwrap();
        let (_, descriptor) = member.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    let bytes = archive.finish().unwrap();
    let size = bytes.len() as u64;
    (End::Tail, bytes, size)
}

fn gguf() -> Sample {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let [short, long] = [4, 8].map(|width| move |number: u64| number.to_le_bytes()[..width].to_vec());
    let start = [b"GGUF".to_vec(), short(3), long(1), long(3)];
    let number = [string("layers"), short(4), short(32)];
    let words = [string("tokens"), short(9), short(8), long(2), string("a"), string("the")];
    let scores = [string("scores"), short(9), short(6), long(2), short(0), short(0)];
    let tensor = [string("embedding"), short(2), long(64), long(64), short(0), long(0)];
    (End::Head, [&start[..], &number, &words, &scores, &tensor].concat().concat(), 1 << 30)
}

fn safetensors() -> Sample {
    (End::Head, [&(2 * MIB).to_le_bytes()[..], b"{\"a\":"].concat(), 1 << 30)
}

/// Gives it a few bytes, and then as many as it asks for.
fn find((end, bytes, size): &Sample) -> Option<Layout> {
    let mut length = 24;
    loop {
        let given = end.range(length, bytes.len() as u64);
        match study(*end, &bytes[given.start as usize..given.end as usize], *size) {
            Ok(layout) => return Some(layout),
            Err(Puzzle::Needs(more)) if length < bytes.len() as u64 => {
                assert!(length < more && more <= MOST_BYTES.min(*size));
                length = more;
            }
            Err(_) => return None,
        }
    }
}

#[test]
fn a_column_brings_the_same_one_of_the_next_row_groups() {
    let mut table = find(&parquet()).unwrap();
    let expected: Vec<_> = (2..10).map(|group| chunk(group, 3)).collect();
    assert_eq!(table.read(&chunk(2, 3), u64::MAX), Guidance::Parts(expected));
    // A fault reads around its page, and so into the columns beside this one.
    let spill = chunk(3, 3).end - 64 * KIB..chunk(3, 3).end + 64 * KIB;
    let Guidance::Parts(parts) = table.read(&spill, MIB) else { panic!() };
    assert_eq!(parts, [spill.start..chunk(3, 3).end, chunk(4, 3), chunk(5, 3)]);
    let last_page = chunk(4, 3).end - 100..chunk(4, 3).end + 3996;
    let Guidance::Parts(parts) = table.read(&last_page, 1) else { panic!() };
    assert_eq!((parts.len(), parts[0].end), (1, chunk(4, 3).end));

    let whole_group = chunk(4, 0).start..chunk(5, 0).start;
    assert_eq!(table.read(&whole_group, u64::MAX), Guidance::Usual);
}

#[test]
fn short_chunks_wait_for_a_second_row_group_and_short_row_groups_are_no_table() {
    assert!(find(&parquet_with(4 * KIB)).is_none());
    let mut table = find(&parquet_with(40 * KIB)).unwrap();
    let mut read = |chunk: u64| table.read(&(4 + chunk * 40 * KIB..4 + (chunk + 1) * 40 * KIB), u64::MAX);
    assert_eq!([read(0), read(5)], [Guidance::Onward, Guidance::Onward]);
    assert!(matches!(read(COLUMNS), Guidance::Parts(parts) if parts.len() == 24));
}

#[test]
fn a_member_is_one_range_until_they_are_read_in_a_row() {
    let Some(Layout::Archive(mut archive)) = find(&zip(&["a", "b", "c", "d", "e"])) else { panic!() };
    let starts = archive.starts.clone();
    assert_eq!(starts.len(), 6);
    for member in [3, 0, 1] {
        let expected = starts[member]..starts[member + 1] + 30;
        assert_eq!(archive.read(&(starts[member]..starts[member] + 30), MIB), Guidance::Parts(vec![expected]));
    }
    assert_eq!(archive.read(&(starts[2]..starts[2] + 30), MIB), Guidance::Onward);
}

#[test]
fn a_model_is_wanted_once_a_tensor_is_read() {
    for (sample, header) in [(gguf(), gguf().1.len() as u64), (safetensors(), 8 + 2 * MIB)] {
        let Some(Layout::Model(mut model)) = find(&sample) else { panic!() };
        assert_eq!(model.tensors.start, header);
        assert!(matches!(model.read(&(header - 1..header + 128 * KIB)), Guidance::Parts(_)));
        assert_eq!(model.read(&(100 * MIB..100 * MIB + 4 * KIB)), Guidance::Onward);
        assert_eq!(model.read(&(9 * MIB..9 * MIB + 128 * KIB)), Guidance::Whole);
    }
    let Some(Layout::Model(model)) = find(&zip(&["m/data.pkl", "m/data/0", "m/version"])) else { panic!() };
    assert!((10_000..10_200).contains(&model.tensors.start));
}

#[test]
fn shards_are_found_by_number_or_by_index() {
    assert_eq!(numbered_shards("m-002-of-00002.gguf"), [0, 1, 2].map(|at| format!("m-00{at}-of-00002.gguf")));
    assert!(numbered_shards("model.safetensors").is_empty() && numbered_shards("m-1-of-999999").len() <= 1);
    assert_eq!(shards_of_index(br#"{"metadata": {}, "weight_map": {"x": "b", "y": "a", "z": "b"}}"#), ["a", "b"]);
    assert!(shards_of_index(b"[1]").is_empty());
}

#[test]
fn damaged_bytes_never_ask_for_much_or_name_what_is_not_there() {
    let mut random = fastrand::Rng::with_seed(1);
    let samples = [parquet(), zip(&["a", "b"]), zip(&["m/data.pkl", "m/data/0"]), gguf(), safetensors()];
    let mut found = 0;
    for round in 0..20_000 {
        let (end, mut bytes, size) = samples[round % samples.len()].clone();
        for _ in 0..random.usize(1..4) {
            let reach = if random.bool() { 200 } else { 5000 }.min(bytes.len());
            let place = end.range(random.usize(1..=reach) as u64, bytes.len() as u64);
            let start = if end == End::Head { place.end - 1 } else { place.start } as usize;
            let value = [0, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..5)];
            bytes.iter_mut().skip(start).take(random.usize(1..=8)).for_each(|byte| *byte = value);
        }
        let Some(mut layout) = find(&(end, bytes, size)) else { continue };
        found += 1;
        for _ in 0..8 {
            let start = random.u64(..size);
            if let Guidance::Parts(parts) = layout.read(&(start..size.min(start + random.u64(1..MIB))), 4 * MIB) {
                assert!(parts.iter().all(|part| part.start < part.end && part.end <= size), "{round}: {parts:?}");
                assert!(parts.iter().map(|part| part.end - part.start).sum::<u64>() <= MOST_BYTES, "{round}");
            }
        }
    }
    assert!((2000..18_000).contains(&found), "{found} were still understood");
}
