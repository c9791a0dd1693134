import numpy as np
import pytest
import torch
from Bio import AlignIO

from torchstoch import alignments
from torchstoch._data.near_copies import hold_out, neighbours

SEQUENCES = ["MKV-LE", "MRVALD", "-KIALE"]
FILES = {
    "wrapped.fasta": "\ufeff>a\r\nMKV\r\n-LE*\r\n\r\n>b\r\nMRV ALD\r\n>c\r\n-KIALE",
    "lower.fa": ">a\nmkv-le\n>b\nmrvald\n>c\n-kiale\n",
    "dots.fa": ">a\nMKV.LE\n>b\nMRVALD\n>c\n.KIale\n",
    "insertions.a2m": ">a\nMK..V-LE\n>b\nMRggVALD\n>c\n-K.aIALE\n",
    "insertions.a3m": ">a\nMKV-LE\n>b\nMRggVALD\n>c\n-KaIALE\n",
    "blocks.sto": "# STOCKHOLM 1.0\n#=GF ID x\na MK..V\nb MRggV\nc -K.aI\n\na .LE\nb ALD\nc ALE\n//\n",
    "upper.fa": ">a\nMKV.LE\n>b\nMRVALD\n>c\n.KIALE\n",
    "a2m.fa": ">a\nMK..V-LE\n>b\nMRggVALD\n>c\n-K.aIALE\n",
    "even.a3m": ">a\nMKV-LaE\n>b\nMRgVALD\n>c\n-KIaALE\n",
    "mmseqs.a3m": "#6\t1\n>a\nMKV-LE\n\0>b\nMRggVALD\n>c\n-KaIALE\n\0",
    "hh.a3m": ">ss_dssp\nCCHH-C\n>ss_conf x\n998712\n>Consensus\nmkVxlE\n>a\nMKV-LE\n>b\nMRggVALD\n>c\n-KaIALE\n",
    "tabs.sto": "# STOCKHOLM 1.0\n#=GF CC\n#=GS a\tDE\tx\na\tMKV-LE\n#=GR a PP ***.**\nb\tMRVALD\nc\t-KIALE\n//\n",
    "empty-insertion.sto": "# STOCKHOLM 1.0\na MK.V-LE\nb MR.VALD\nc -K.IALE\n//\n",
    "reference.sto": "# STOCKHOLM 1.0\na MK--V-LE\nb MRGGVALD\nc -K-AIALE\n#=GC RF xx..xxxx\n//\n",
}


def read(tmp_path, text, name="family.fasta", schema=None):
    (tmp_path / name).write_bytes(text.encode())
    return alignments.read(tmp_path / name, schema)


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_codes(tmp_path, name):
    alignment = read(tmp_path, FILES[name], name)
    assert alignment.codes.tolist() == [list(map(alignments.PROTEIN.index, each)) for each in SEQUENCES]
    assert (alignment.names, alignment.known) == (["a", "b", "c"], None)
    alignments.write(tmp_path / "out.fasta", alignment.codes, alignment.schema, alignment.names)
    assert (tmp_path / "out.fasta").read_text() == ">a\nMKV-LE\n>b\nMRVALD\n>c\n-KIALE\n"


def test_unknown_letters_are_gaps_in_the_mask_and_t_is_u(tmp_path):
    assert read(tmp_path, ">a\nMXV\n>b\nMRB\n").known.tolist() == [[True, False, True], [True, True, False]]
    rna = read(tmp_path, ">a\nACGUU\n>b\nN-CTA\n")
    assert rna.schema == alignments.schema_of(5, alignments.RNA)
    assert (rna.codes[1].tolist(), rna.known[1, 0]) == ([0, 0, 2, 4, 1], False)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (">a\nMKV\n>b\nMK\n>c\nMKV\n", "x.fa", "sequence 'b' of .* has 2 sites, and most have 3"),
        (">a\nMKV\n>b\nM7V\n", "x.fa", "sequence 'b' of .* has '7' at site 2"),
        (">a\nMKVL\n", "x.fa", "has 4 sites, but the model has 3"),
        (">a\nACG\n", "x.fa", "seems to have the alphabet"),
        (FILES["blocks.sto"], "x.fa", "is not FASTA"),
        (FILES["blocks.sto"] * 2, "x.sto", "not one whole Stockholm alignment"),
        (FILES["blocks.sto"].partition("\n\n")[0], "x.sto", "cut off before its '//'"),
        ("", "x.sto", "not one whole Stockholm alignment"),
    ],
)
def test_a_flawed_file_is_refused_with_the_place(tmp_path, text, name, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, name, alignments.schema_of(3))


def test_weights_count_the_similar_sequences():
    codes = (torch.rand(2500, 10) < 0.2).long()
    similar = torch.cdist(codes.double(), codes.double(), p=0) <= 1
    torch.testing.assert_close(alignments.sequence_weights(codes), 1 / similar.double().sum(1))


@pytest.mark.parametrize(("name", "form"), [("family.fasta", "fasta"), ("family.sto", "stockholm")])
def test_what_biopython_writes_is_read_as_it_reads_it(tmp_path, cases, name, form):
    theirs = AlignIO.read(cases / "ss-pred.a3m", "fasta")[1:]
    AlignIO.write(theirs, tmp_path / name, form)
    ours = alignments.read(tmp_path / name)
    assert ours.codes.tolist() == [list(map(alignments.PROTEIN.index, record.seq)) for record in theirs]


def test_no_sequence_is_lost_or_made_up(cases):
    whole = alignments.read(cases / "ss-pred.a3m")
    assert (len(whole.names), whole.names[0]) == (30, "seq0 sample protein")
    assert torch.equal(alignments.read(cases / "space-before-first.fasta").codes, whole.codes)
    with pytest.raises(ValueError, match=r"line 1 of .* give the first sequence its title"):
        alignments.read(cases / "no-first-mark.fasta")


def test_dna_with_many_ambiguous_bases_is_dna(tmp_path):
    dna = read(tmp_path, ">a\nACGTRACGTY\n>b\nYACGTRACGT\n")
    assert (dna.schema, int((~dna.known).sum())) == (alignments.schema_of(10, "-ACGT"), 4)


def test_copies_that_differ_in_unknown_letters_share_one_weight():
    codes = torch.randint(1, 21, (60,)).repeat(200, 1)
    starts = torch.randint(50, (200, 1))
    known = (torch.arange(60) < starts) | (torch.arange(60) >= starts + 10)
    assert alignments.sequence_weights(codes * known, mask=known).sum() == pytest.approx(1)
    assert alignments.sequence_weights(codes * known).sum() > 5


def test_no_held_out_sequence_has_a_near_copy_in_training():
    letters = (torch.rand(600, 20) < 0.22).to(torch.int16)
    are_alike = (torch.cdist(letters.double(), letters.double(), p=0) <= 2).numpy()
    is_held_out = hold_out(neighbours(letters.numpy(), 0.9, progress=False).groups, 60)
    assert is_held_out.sum() == 60
    assert not are_alike[is_held_out][:, ~is_held_out].any()
    assert are_alike[is_held_out][:, is_held_out].sum() > 60
    at_random = hold_out(np.arange(600), 60)
    assert are_alike[at_random][:, ~at_random].any()
