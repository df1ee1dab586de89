//! Audio files as people have them, and files of codes.

use std::f32::consts::TAU;

use hexquant_core::Result;
use hexquant_core::audio::{AudioReader, Codes};
use hexquant_core::io::MemoryFile;
use hexquant_core::models::Mimi;
use pollster::block_on;
use rand::RngExt;

use crate::support::*;

/// Every file is read at this rate, which is the codec's.
const RATE: usize = 24_000;
/// The tone lasts a quarter of a second.
const TONE_LEN: usize = RATE / 4;
const WAV_HEADER_BYTES: usize = 44;

/// Makes the tone that `fixtures/mimi.py` saves in each format.
fn tone(rate: usize) -> Vec<f32> {
    (0..rate / 4)
        .map(|index| 0.5 * (TAU * 220.0 * index as f32 / rate as f32).sin())
        .collect()
}

/// Makes a WAV file of 32-bit floats.
fn wav(rate: usize, channels: u16, samples: &[f32]) -> Vec<u8> {
    const FORMAT_BYTES: u32 = 16;
    const FLOATS: u16 = 3;
    const SAMPLE_BITS: u16 = 32;

    let rate = rate as u32;
    let data: &[u8] = bytemuck::cast_slice(samples);
    let frame_bytes = channels * SAMPLE_BITS / 8;
    // This length leaves out the tag before it, and itself.
    let riff_len = (WAV_HEADER_BYTES + data.len() - 8) as u32;
    let parts: [&[u8]; 13] = [
        b"RIFF",
        &riff_len.to_le_bytes(),
        b"WAVEfmt ",
        &FORMAT_BYTES.to_le_bytes(),
        &FLOATS.to_le_bytes(),
        &channels.to_le_bytes(),
        &rate.to_le_bytes(),
        &(rate * u32::from(frame_bytes)).to_le_bytes(),
        &frame_bytes.to_le_bytes(),
        &SAMPLE_BITS.to_le_bytes(),
        b"data",
        &(data.len() as u32).to_le_bytes(),
        data,
    ];
    parts.concat()
}

fn mono_wav(samples: &[f32]) -> Vec<u8> {
    wav(RATE, 1, samples)
}

fn fixture_bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

fn read(bytes: impl Into<Vec<u8>>) -> Result<Vec<f32>> {
    let file = MemoryFile::new("clip", bytes);
    let mut reader = block_on(AudioReader::from_source(&*file, RATE))?;
    reader.read(usize::MAX)
}

#[track_caller]
fn assert_is_the_tone(name: &str, file: Vec<u8>, decibels: f64) {
    /// Filters and lossy codecs blur this many samples at each end.
    const EDGE: usize = 400;

    let found = read(file).unwrap();
    assert_eq!(found.len(), TONE_LEN, "{name}");
    let middle = EDGE..TONE_LEN - EDGE;
    let agreement = sqnr(&tone(RATE)[middle.clone()], &found[middle]);
    assert!(agreement > decibels, "{name}: {agreement} dB");
}

#[test]
fn every_rate_channel_count_and_format_gives_the_same_sound() {
    for rate in [8000, 16_000, 22_048, 24_000, 44_100, 48_000, 96_000] {
        // This allows a sample of delay, which is 25 dB at this pitch.
        assert_is_the_tone(&format!("{rate} Hz"), wav(rate, 1, &tone(rate)), 24.0);
    }
    let stereo: Vec<f32> = tone(RATE)
        .into_iter()
        .flat_map(|sample| [1.5 * sample, 0.5 * sample])
        .collect();
    assert_is_the_tone("stereo", wav(RATE, 2, &stereo), 100.0);
    for (name, decibels) in [("tone.flac", 80.0), ("tone.mp3", 20.0), ("tone.ogg", 20.0)] {
        assert_is_the_tone(name, fixture_bytes(name), decibels);
    }
}

#[test]
fn a_bad_audio_file_is_named_with_its_fault() {
    assert_refused(read(Vec::new()), &["clip is empty"]);
    assert_refused(read(mono_wav(&[])), &["clip holds no samples"]);
    let cut_wav = &mono_wav(&tone(RATE))[..9000];
    assert_refused(read(cut_wav), &["clip is damaged or cut short"]);
    let cut_flac = &fixture_bytes("tone.flac")[..900];
    assert_refused(read(cut_flac), &["clip is damaged or cut short"]);
    assert_refused(read(mono_wav(&[0.0, f32::NAN])), &["clip", "not a number"]);
    assert_refused(read(mono_wav(&[0.0, 20_000.0])), &["clip", "full scale"]);
    assert_refused(read(wav(5, 1, &[0.0; 9])), &["clip", "5 Hz"]);
    let notes = b"Some notes, and no audio at all.".repeat(9);
    assert_refused(read(notes), &["clip", "WAV"]);
}

#[test]
fn audio_is_read_to_its_end_or_refused() {
    let mp3 = fixture_bytes("tone.mp3");
    let ogg = fixture_bytes("tone.ogg");
    let flac = fixture_bytes("tone.flac");
    let whole = mono_wav(&tone(RATE));

    // This file's first frames are the largest, so a length that is guessed from them is far too short.
    let headerless = fixture_bytes("headerless.mp3");
    assert!(read(headerless).unwrap().len() >= 3 * RATE);
    assert!(read(mp3.repeat(3)).unwrap().len() >= 3 * TONE_LEN);
    let with_notes = [&whole[..], b"LIST", &2000_u32.to_le_bytes(), &[b' '; 2000]].concat();
    assert_eq!(read(with_notes).unwrap().len(), TONE_LEN);

    for file in [&mp3, &ogg, &flac] {
        let cut = &file[..file.len() - 300];
        assert_refused(read(cut), &["clip is damaged or cut short"]);
    }
    for file in [&ogg, &flac, &whole] {
        assert_refused(read(file.repeat(2)), &["several", "as one"]);
    }
    let unfinished = [&mono_wav(&[])[..], &whole[WAV_HEADER_BYTES..]].concat();
    assert_refused(read(unfinished), &["clip goes on after the 0 samples"]);
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    let header_len = (header.len() as u16).to_le_bytes();
    [
        b"\x93NUMPY\x01\x00",
        &header_len[..],
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn read_codes(bytes: Vec<u8>) -> Result<Codes> {
    let file = MemoryFile::new("a.npy", bytes);
    block_on(Codes::read(&*file, &Mimi::default()))
}

#[test]
fn codes_are_read_as_numpy_saves_them() {
    let codes = Codes {
        codebooks: 2,
        values: vec![1, 4, 2, 5, 3, 2047],
    };
    let written: Vec<u8> = codes.to_npy().flatten().collect();
    let numpys = fixture_bytes("codes.npy");
    let comma = numpys.windows(3).position(|text| text == b", }").unwrap();
    let without_comma = [&numpys[..comma], b"}  ", &numpys[comma + 3..]].concat();
    assert_eq!(written, without_comma);
    assert!(Codes::is_ours(&written));
    assert!(!Codes::is_ours(&numpys));
    assert_eq!(read_codes(written).unwrap(), codes);
    let wide = npy(
        "{'descr': '<i8', 'fortran_order': True, 'shape': (2, 3), }",
        bytemuck::cast_slice(&[1_i64, 4, 2, 5, 3, 2047]),
    );
    assert_eq!(read_codes(wide).unwrap(), codes);
}

#[test]
fn a_bad_file_of_codes_is_named_with_its_fault() {
    let short = |shape: &str, values: &[i16]| {
        let header = format!("{{'descr': '<i2', 'shape': ({shape})}}");
        read_codes(npy(&header, bytemuck::cast_slice(values)))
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
    let floats = npy("{'descr': '<f4', 'shape': (1, 1)}", &[0; 4]);
    assert_refused(read_codes(floats), &["integers"]);
}

#[test]
fn mutated_files_never_panic() {
    let mut random = random(5);
    let files = ["tone.flac", "tone.mp3", "tone.ogg", "codes.npy"].map(fixture_bytes);
    let mut refused = 0;
    for file in files.into_iter().chain([wav(16_000, 1, &tone(800))]) {
        for _ in 0..150 {
            let mut bytes = file.clone();
            let place = random.random_range(0..bytes.len().min(160));
            bytes[place] = random.random();
            if read(bytes.clone()).is_err() && read_codes(bytes).is_err() {
                refused += 1;
            }
        }
    }
    assert!(refused > 100);
}
