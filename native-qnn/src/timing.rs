//! Reads the timing model in QNN's compiler, and extends it to the chips that it does not cover.

use hexquant_core::{Result, error};

use crate::output::Scratch;
use crate::session::Sharing;
use crate::{Runtime, Soc, provider_options};

/// QNN's profile has a line that ends with this name, and has the time as its third field.
const SIMULATED_TIME: &str = "Simulated (Accelerator exec time us)";
const VALUE_FIELD: usize = 2;

/// QNN prices graphs for these chips, and for no other that we compile for.
const PRICED: [&str; 3] = ["QCS9100", "SA8255", "SC8480XP"];

/// How fast a chip runs Llama 3.2 1B, in tokens a second, as Qualcomm publishes it.
///
/// The figures are those of `geniex_qairt` at `w4a16` and a context of 4,096, from the model's `perf.yaml` in
/// <https://github.com/qualcomm/ai-hub-models>.
struct Published {
    part: &'static str,
    decode: f64,
    prefill: f64,
}

const QCS9100: Published = Published {
    part: "QCS9100",
    decode: 39.6,
    prefill: 2112.0,
};
const X_ELITE: Published = Published {
    part: "SC8380XP",
    decode: 43.8,
    prefill: 2112.0,
};
const ELITE: Published = Published {
    part: "SM8750",
    decode: 60.2,
    prefill: 3216.0,
};
const ELITE_GEN_5: Published = Published {
    part: "SM8850",
    decode: 75.5,
    prefill: 4604.0,
};
const PUBLISHED: [Published; 4] = [QCS9100, X_ELITE, ELITE, ELITE_GEN_5];

/// Qualcomm publishes no such speed for the first chip of each pair. The second is the nearest that has one.
/// The smaller chips are left out, since they may be half as fast as any of these.
const NEAREST: [(&str, &str); 5] = [
    ("SM8550", "QCS9100"),
    ("QCS8550", "QCS9100"),
    ("SM8650", "SC8380XP"),
    ("SM8845", "SM8750"),
    ("SM8975", "SM8850"),
];

/// How to price graphs for one chip.
pub(crate) struct Pricing {
    /// QNN prices the graphs for this chip.
    pub priced: Soc,
    /// The chip is taken to be as fast as this one, for want of a figure of its own.
    pub taken_as: Option<&'static str>,
    /// The time of a reply's step is multiplied by this.
    pub step_factor: f64,
    /// The time of a prompt is multiplied by this.
    pub prompt_factor: f64,
}

impl Pricing {
    pub fn of(soc: Soc) -> Result<Self> {
        if PRICED.contains(&soc.part) {
            return Ok(Self {
                priced: soc,
                taken_as: None,
                step_factor: 1.0,
                prompt_factor: 1.0,
            });
        }
        let nearest = NEAREST.into_iter().find(|(part, _)| *part == soc.part);
        let taken_as = nearest.map(|(_, other)| other);
        let part = taken_as.unwrap_or(soc.part);
        let Some(published) = PUBLISHED.iter().find(|published| published.part == part) else {
            let scaled = PUBLISHED.map(|published| published.part);
            let others = scaled.into_iter().filter(|part| !PRICED.contains(part));
            let parts = PRICED.into_iter().chain(others);
            return Err(error!(
                Unsupported,
                "QNN can't price graphs for {}, and we know of no published speed to scale by. Choose the nearest of {}.",
                soc.part,
                Vec::from_iter(parts).join(", ")
            ));
        };
        // This is the priced chip whose estimates come closest to what is published for it.
        Ok(Self {
            priced: QCS9100.part.parse()?,
            taken_as,
            step_factor: QCS9100.decode / published.decode,
            prompt_factor: QCS9100.prefill / published.prefill,
        })
    }
}

impl Runtime {
    /// The milliseconds that QNN expects an ONNX model to take.
    pub(crate) fn price(&self, model: &[u8], soc: Soc) -> Result<f64> {
        let scratch = Scratch::new()?;
        let profile = scratch.path().join("profile.csv");
        let mut options = provider_options(soc);
        options.push(("profiling_level", "detailed".into()));
        options.push(("profiling_file_path", profile.display().to_string()));
        let _turn = self.turn();
        self.compile(
            model,
            &options,
            &scratch.path().join("graph.onnx"),
            Sharing::None,
        )?;

        let profile = std::fs::read_to_string(&profile).unwrap_or_default();
        let line = profile.lines().find(|line| line.contains(SIMULATED_TIME));
        let microseconds =
            line.and_then(|line| line.split(',').nth(VALUE_FIELD)?.parse::<f64>().ok());
        let microseconds = microseconds.ok_or_else(|| {
            error!(
                Unsupported,
                "QNN {} gives no time for {} on this machine. Estimate on x86-64 Linux.",
                self.version,
                soc.part
            )
        })?;
        Ok(microseconds / 1000.0)
    }
}
