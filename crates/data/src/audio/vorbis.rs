//! Vorbis in Ogg.

use symphonia::core::codecs::audio::well_known::CODEC_ID_VORBIS;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::default::codecs::VorbisDecoder;

use super::ogg::{Packet, Packets, Page};
use super::packet;
use super::sink::{Format, Sink};
use super::vorbis_setup::is_decoded_right;

/// For each number of channels, where the decoder puts each of the file's.
const PLACES: [&[usize]; 8] = [
    &[0],
    &[0, 1],
    &[0, 2, 1],
    &[0, 1, 2, 3],
    &[0, 2, 1, 3, 4],
    &[0, 2, 1, 4, 5, 3],
    &[0, 2, 1, 5, 6, 4, 3],
    &[0, 2, 1, 6, 7, 4, 5, 3],
];

pub struct Vorbis<'a> {
    pub format: Format,
    packets: Packets<'a>,
    decoder: Box<VorbisDecoder>,
    /// The channels of the first page of sound, which is decoded to find where the stream starts.
    head: Vec<Vec<f32>>,
    head_page: usize,
    /// The sample at which `head` starts. It is below 0 if the stream hides its first samples.
    head_start: i64,
    /// The granule of sample 0.
    origin: i64,
}

impl<'a> Vorbis<'a> {
    pub fn open(pages: Vec<Page<'a>>) -> Result<Vorbis<'a>, String> {
        let mut packets = Packets::new(pages);
        let (Some(identity), Some(_), Some(setup)) =
            (packets.next()?, packets.next()?, packets.next()?)
        else {
            return Err("the Vorbis stream lacks its headers".into());
        };
        let Some(&[channels, a, b, c, d, .., blocks]) = identity.bytes.get(11..29) else {
            return Err("the Vorbis header is damaged".into());
        };
        let (channels, rate) = (usize::from(channels), u32::from_le_bytes([a, b, c, d]));
        if !(1..=PLACES.len()).contains(&channels) {
            return Err(format!(
                "Vorbis with {channels} channels is not supported; the limit is 8"
            ));
        }
        let mut parameters = AudioCodecParameters::new();
        let headers = [&identity.bytes[..], &setup.bytes].concat();
        parameters.for_codec(CODEC_ID_VORBIS).with_extra_data(headers.into());
        let decoder = VorbisDecoder::try_new(&parameters, &AudioDecoderOptions::default());
        let decoder = decoder.map_err(|why| format!("the Vorbis header is damaged ({why})"))?;
        if channels > 1 && is_decoded_right(&setup.bytes, channels as u32, blocks) != Some(true) {
            return Err(format!(
                "the way in which its {channels} Vorbis channels are coded is not supported; \
                 convert it to FLAC"
            ));
        }
        let mut vorbis = Vorbis {
            format: Format { rate, channels, len: 0 },
            packets,
            decoder: Box::new(decoder),
            head: Vec::new(),
            head_page: 0,
            head_start: 0,
            origin: 0,
        };
        vorbis.find_ends()?;
        Ok(vorbis)
    }

    fn find_ends(&mut self) -> Result<(), String> {
        let mut head = vec![Vec::new(); self.format.channels];
        self.head_page = loop {
            let Some(packet) = self.packets.next()? else { return Ok(()) };
            self.decode(&packet, |channel, samples| head[channel].extend_from_slice(samples))?;
            if packet.ends_page {
                break packet.page;
            }
        };
        let pages = &self.packets.pages;
        let page = pages[self.head_page];
        let start = page.granule().ok_or_else(|| page.damaged())? - head[0].len() as i64;
        // A last page with too many samples has them at its end.
        self.head_start = if page.is_last() { 0 } else { start.min(0) };
        (self.head, self.origin) = (head, start.max(0));
        let last = pages.iter().rposition(|page| page.granule().is_some()).unwrap_or(0);
        pages[last..].iter().try_for_each(Page::check)?;
        let len = pages[last].granule().and_then(|end| u64::try_from(end - self.origin).ok());
        self.format.len = len.ok_or_else(|| pages[last].damaged())?;
        Ok(())
    }

    /// Gives `take` each channel in the file's order, and returns their length.
    fn decode(
        &mut self,
        packet: &Packet<'_>,
        mut take: impl FnMut(usize, &[f32]),
    ) -> Result<i64, String> {
        if packet.bytes.is_empty() {
            return Ok(0);
        }
        let block = packet::decode(&mut *self.decoder, &packet.bytes)
            .map_err(|why| format!("{} ({why})", self.packets.pages[packet.page].damaged()))?;
        let mut len = 0;
        for (channel, &place) in PLACES[self.format.channels - 1].iter().enumerate() {
            let samples = packet::planes(block).nth(place).ok_or("a channel is missing")?;
            take(channel, samples);
            len = samples.len() as i64;
        }
        Ok(len)
    }

    pub fn read(&mut self, sink: &mut Sink<'_>) -> Result<(), String> {
        let mut next = self.head_start;
        for (channel, samples) in self.head.iter().enumerate() {
            sink.put(channel, self.head_start, samples, |x| x);
            next = self.head_start + samples.len() as i64;
        }
        next = self.seek(sink.span.start as i64)?.unwrap_or(next);
        while next < sink.span.end as i64 {
            let Some(packet) = self.packets.next()? else {
                let len = self.format.len;
                return Err(format!("the Vorbis stream ends after sample {next} of {len}"));
            };
            next +=
                self.decode(&packet, |channel, samples| sink.put(channel, next, samples, |x| x))?;
        }
        Ok(())
    }

    /// Goes to the end of the last page that ends by the sample `goal`, and returns the next sample,
    /// unless that saves nothing.
    fn seek(&mut self, goal: i64) -> Result<Option<i64>, String> {
        let pages = self.packets.pages.iter().enumerate().skip(self.head_page);
        let ends = pages.filter(|(_, page)| !page.is_last());
        let ends = ends.filter_map(|(at, page)| Some((at, page.granule()? - self.origin)));
        let mut ends = ends.rev().skip_while(|&(_, end)| end > goal);
        let (Some((page, end)), Some((before, _))) = (ends.next(), ends.next()) else {
            return Ok(None);
        };
        self.packets.seek(before)?;
        self.decoder.reset();
        // The next packet overlaps the last one with any bytes.
        let mut overlapped = None;
        while let Some(packet) = self.packets.next()? {
            let is_done = packet.page == page && packet.ends_page;
            overlapped = Some(packet).filter(|packet| !packet.bytes.is_empty()).or(overlapped);
            if is_done {
                break;
            }
        }
        let overlapped = overlapped.ok_or_else(|| self.packets.pages[page].damaged())?;
        self.decode(&overlapped, |_, _| {})?;
        Ok(Some(end))
    }
}
