import pytest
import torch

from torchstoch import alignments

SEQUENCES = ["MKV-LE", "MRVALD", "-KIALE"]
FILES = {
    "wrapped.fasta": "\ufeff>a\r\nMKV\r\n-LE*\r\n\r\n>b\r\nMRV ALD\r\n>c\r\n-KIALE",
    "lower.fa": ">a\nmkv-le\n>b\nmrvald\n>c\n-kiale\n",
    "dots.fa": ">a\nMKV.LE\n>b\nMRVALD\n>c\n.KIale\n",
    "insertions.a2m": ">a\nMK..V-LE\n>b\nMRggVALD\n>c\n-K.aIALE\n",
    "insertions.a3m": ">a\nMKV-LE\n>b\nMRggVALD\n>c\n-KaIALE\n",
    "blocks.sto": "# STOCKHOLM 1.0\n#=GF ID x\na MK..V\nb MRggV\nc -K.aI\n\na .LE\nb ALD\nc ALE\n//\n",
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
