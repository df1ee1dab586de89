//! Audio files as people have them, and files of codes.

use std::f32::consts::TAU;

use hexquant_core::Result;
use hexquant_core::audio::{AudioReader, Codes};
use hexquant_core::io::MemoryFile;
use hexquant_core::models::Mimi;
use pollster::block_on;
use rand::RngExt;

use crate::support::*;

/// A quarter of a second of what `fixtures/mimi.py` saves in each format.
fn tone(rate: usize) -> Vec<f32> {
    (0..rate / 4)
        .map(|index| 0.5 * (TAU * 220.0 * index as f32 / rate as f32).sin())
        .collect()
}

fn wav(rate: u32, channels: u16, samples: &[f32]) -> Vec<u8> {
    let data: &[u8] = bytemuck::cast_slice(samples);
    let (len, block) = (data.len() as u32, 4 * u32::from(channels));
    let format = [
        16,
        3 | u32::from(channels) << 16,
        rate,
        rate * block,
        block | 32 << 16,
    ];
    [
        b"RIFF",
        &(36 + len).to_le_bytes()[..],
        b"WAVEfmt ",
        bytemuck::cast_slice(&format),
        b"data",
        &len.to_le_bytes(),
        data,
    ]
    .concat()
}

fn read(bytes: Vec<u8>) -> Result<Vec<f32>> {
    block_on(AudioReader::from_source(
        &*MemoryFile::new("clip", bytes),
        24_000,
    ))?
    .read(usize::MAX)
}

#[track_caller]
fn assert_is_the_tone(name: &str, found: &[f32], decibels: f64) {
    assert_eq!(found.len(), 6000, "{name}");
    let agreement = sqnr(&tone(24_000)[400..5600], &found[400..5600]);
    assert!(agreement > decibels, "{name}: {agreement} dB");
}

#[test]
fn every_rate_channel_count_and_format_gives_the_same_sound() {
    for rate in [8000, 16_000, 22_048, 24_000, 44_100, 48_000, 96_000] {
        // Within a sample of delay, which is 25 dB at this pitch.
        assert_is_the_tone(
            &format!("{rate} Hz"),
            &read(wav(rate as u32, 1, &tone(rate))).unwrap(),
            24.0,
        );
    }
    let stereo: Vec<f32> = tone(24_000)
        .into_iter()
        .flat_map(|sample| [1.5 * sample, 0.5 * sample])
        .collect();
    assert_is_the_tone("stereo", &read(wav(24_000, 2, &stereo)).unwrap(), 100.0);
    for (name, decibels) in [("tone.flac", 80.0), ("tone.mp3", 20.0), ("tone.ogg", 20.0)] {
        assert_is_the_tone(
            name,
            &read(std::fs::read(fixture(name)).unwrap()).unwrap(),
            decibels,
        );
    }
}

#[test]
fn a_bad_audio_file_is_named_with_its_fault() {
    assert_refused(read(Vec::new()), &["clip is empty"]);
    assert_refused(read(wav(24_000, 1, &[])), &["clip holds no samples"]);
    assert_refused(
        read(wav(24_000, 1, &tone(24_000))[..9000].to_vec()),
        &["clip is damaged or cut short"],
    );
    assert_refused(
        read(std::fs::read(fixture("tone.flac")).unwrap()[..900].to_vec()),
        &["clip is damaged or cut short"],
    );
    assert_refused(
        read(wav(24_000, 1, &[0.0, f32::NAN])),
        &["clip", "not a number"],
    );
    assert_refused(
        read(wav(24_000, 1, &[0.0, 20_000.0])),
        &["clip", "full scale"],
    );
    assert_refused(read(wav(5, 1, &[0.0; 9])), &["clip", "5 Hz"]);
    assert_refused(
        read(b"Some notes, and no audio at all.".repeat(9)),
        &["clip", "WAV"],
    );
}

#[test]
fn audio_is_read_to_its_end_or_refused() {
    let [mp3, ogg, flac, headerless] = ["tone.mp3", "tone.ogg", "tone.flac", "headerless.mp3"]
        .map(|name| std::fs::read(fixture(name)).unwrap());
    // Its first frames are the largest, so a length that is guessed from them is far too short.
    assert!(read(headerless).unwrap().len() >= 3 * 24_000);
    assert!(read(mp3.repeat(3)).unwrap().len() >= 3 * 6000);
    let whole = wav(24_000, 1, &tone(24_000));
    let with_notes = [&whole[..], b"LIST", &2000_u32.to_le_bytes(), &[b' '; 2000]].concat();
    assert_eq!(read(with_notes).unwrap().len(), 6000);
    for file in [&mp3, &ogg, &flac] {
        assert_refused(
            read(file[..file.len() - 300].to_vec()),
            &["clip is damaged or cut short"],
        );
    }
    for file in [&ogg, &flac, &whole] {
        assert_refused(read(file.repeat(2)), &["several", "as one"]);
    }
    let unfinished = [&wav(24_000, 1, &[])[..], &whole[44..]].concat();
    assert_refused(read(unfinished), &["clip goes on after the 0 samples"]);
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn read_codes(bytes: Vec<u8>) -> Result<Codes> {
    block_on(Codes::read(
        &*MemoryFile::new("a.npy", bytes),
        &Mimi::default(),
    ))
}

#[test]
fn codes_are_read_as_numpy_saves_them() {
    let codes = Codes {
        codebooks: 2,
        values: vec![1, 4, 2, 5, 3, 2047],
    };
    let written: Vec<u8> = codes.to_npy().flatten().collect();
    let numpys = std::fs::read(fixture("codes.npy")).unwrap();
    let comma = numpys.windows(3).position(|text| text == b", }").unwrap();
    assert_eq!(
        written,
        [&numpys[..comma], b"}  ", &numpys[comma + 3..]].concat()
    );
    assert!(Codes::is_ours(&written) && !Codes::is_ours(&numpys));
    assert_eq!(read_codes(written).unwrap(), codes);
    let wide = npy(
        "{'descr': '<i8', 'fortran_order': True, 'shape': (2, 3), }",
        bytemuck::cast_slice(&[1_i64, 4, 2, 5, 3, 2047]),
    );
    assert_eq!(read_codes(wide).unwrap(), codes);

    let short = |shape: &str, values: &[i16]| {
        read_codes(npy(
            &format!("{{'descr': '<i2', 'shape': ({shape})}}"),
            bytemuck::cast_slice(values),
        ))
    };
    assert_refused(
        short("1, 2", &[0, 2048]),
        &["a.npy", "code 2048 in frame 1", "0 to 2047"],
    );
    assert_refused(short("1, 2", &[-1, 0]), &["code -1"]);
    assert_refused(short("1, 3", &[0, 0]), &["cut short"]);
    assert_refused(short("40, 1", &[0; 40]), &["1 to 32 codebooks", "shape"]);
    assert_refused(short("2, 1, 1", &[0; 2]), &["one clip"]);
    assert_refused(short("8, 0", &[]), &["no frames"]);
    assert_refused(
        read_codes(npy("{'descr': '<f4', 'shape': (1, 1)}", &[0; 4])),
        &["integers"],
    );
}

#[test]
fn mutated_files_never_panic() {
    let mut random = random(5);
    let files = ["tone.flac", "tone.mp3", "tone.ogg", "codes.npy"]
        .map(|name| std::fs::read(fixture(name)).unwrap());
    let mut refused = 0;
    for file in files.into_iter().chain([wav(16_000, 1, &tone(800))]) {
        for _ in 0..150 {
            let mut bytes = file.clone();
            let place = random.random_range(0..bytes.len().min(160));
            bytes[place] = random.random();
            refused += usize::from(read(bytes.clone()).is_err() && read_codes(bytes).is_err());
        }
    }
    assert!(refused > 100);
}
