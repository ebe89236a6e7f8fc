package monitor

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Sample is one figure, or one fact in words.
type Sample struct {
	Name  string // the json names on the way to it, joined by underscores
	Help  string
	Value float64
	Text  string
	// Label and LabelValue tell apart the samples of the elements of a list.
	Label, LabelValue string
}

// Counts reports whether the figure only grows.
func (s Sample) Counts() bool { return strings.HasSuffix(s.Name, "_total") }

// Flatten returns the samples in a struct of stats, in the order of its fields.
func Flatten[Stats any](stats Stats) []Sample { return flatten(nil, Sample{}, reflect.ValueOf(stats)) }

func flatten(samples []Sample, at Sample, value reflect.Value) []Sample {
	switch kind := value.Kind(); {
	case kind == reflect.Pointer && !value.IsNil():
		return flatten(samples, at, value.Elem())
	case kind == reflect.Struct:
		for field, inner := range value.Fields() {
			if label := field.Tag.Get("label"); label != "" {
				at.Label, at.LabelValue = label, inner.String()
			} else if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.IsExported() && name != "-" {
				samples = flatten(samples, at.child(name, field.Tag.Get("help")), inner)
			}
		}
		return samples
	case kind == reflect.Slice && isLabelled(value.Type().Elem()):
		for _, element := range value.Seq2() {
			samples = flatten(samples, at, element)
		}
		return samples
	case kind == reflect.Map:
		keys := value.MapKeys()
		slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(fmt.Sprint(a), fmt.Sprint(b)) })
		for _, key := range keys {
			samples = flatten(samples, at.child(fmt.Sprint(key), ""), value.MapIndex(key))
		}
		return samples
	case kind == reflect.Bool:
		if value.Bool() {
			at.Value = 1
		}
	case value.CanConvert(reflect.TypeFor[float64]()):
		at.Value = value.Convert(reflect.TypeFor[float64]()).Float()
	case kind == reflect.String && value.Len() > 0:
		at.Text = value.String()
	case value.Type() == reflect.TypeFor[[]string]() && value.Len() > 0:
		at.Text = strings.Join(value.Interface().([]string), ", ")
	default:
		return samples
	}
	return append(samples, at)
}

func (s Sample) child(name, help string) Sample {
	return Sample{Name: strings.Trim(s.Name+"_"+name, "_"), Help: cmp.Or(help, s.Help), Label: s.Label, LabelValue: s.LabelValue}
}

func isLabelled(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.NumField() > 0 && t.Field(0).Tag.Get("label") != ""
}
